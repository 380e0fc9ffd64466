"""Run mixture-of-experts models that are too big for the graphics card."""
