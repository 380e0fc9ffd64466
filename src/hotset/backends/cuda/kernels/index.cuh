// The indexer's part of a page, in f16: a key for each token, then one for each block. Defines: INDEX_DIM, BLOCK.
#pragma once
#include "common.cuh"

DEVICE u16* token_key(u8* cache, u64 page_bytes, const int* pages, int position) {
  return reinterpret_cast<u16*>(cache + pages[position / PAGE_TOKENS] * page_bytes) +
         position % PAGE_TOKENS * INDEX_DIM;
}

DEVICE u16* block_key(u8* cache, u64 page_bytes, const int* pages, int block) {
  constexpr int PER_PAGE = PAGE_TOKENS / BLOCK;
  return reinterpret_cast<u16*>(cache + pages[block / PER_PAGE] * page_bytes) +
         (PAGE_TOKENS + block % PER_PAGE) * INDEX_DIM;
}
