"""Limits that several parts must agree on."""

MAX_DECODE_ROWS = 8  # the largest batch that a GPU runs as a CUDA graph; a larger one is a prefill
MAX_VERIFY_ROWS = MAX_DECODE_ROWS  # a request's last token and its drafts; at most MAX_DECODE_ROWS
MAX_DRAFTS = MAX_VERIFY_ROWS - 1  # so also the rows that recurrent state can take back, and a chain of MTP drafts
