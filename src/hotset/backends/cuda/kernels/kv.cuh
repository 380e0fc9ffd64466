// One KV head's part of a page: keys as [token][HEAD], then values as [HEAD][token], in f16. Both are thus laid out
// as tensor cores take them, and attention reads them straight into registers.
#pragma once
#include "common.cuh"

DEVICE u16* page_keys(u8* store, u64 page_bytes, int page, int kv_head) {
  return reinterpret_cast<u16*>(store + page * page_bytes) + kv_head * 2 * PAGE * HEAD;
}
