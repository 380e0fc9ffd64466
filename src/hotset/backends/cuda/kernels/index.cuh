// The indexer's part of a page, in f16: a key for each token, then one for each block. Defines: WIDTH, BLOCK.
#pragma once
#include "common.cuh"

DEVICE u16* token_key(u8* store, u64 page_bytes, const int* pages, int position) {
  return reinterpret_cast<u16*>(store + pages[position / PAGE] * page_bytes) + position % PAGE * WIDTH;
}

DEVICE u16* block_key(u8* store, u64 page_bytes, const int* pages, int block) {
  constexpr int EACH = PAGE / BLOCK;
  return reinterpret_cast<u16*>(store + pages[block / EACH] * page_bytes) + (PAGE + block % EACH) * WIDTH;
}
