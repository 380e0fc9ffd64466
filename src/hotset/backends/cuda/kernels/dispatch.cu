// Sorts a decode batch's experts into hits, pulls and the pool's share, and rings the doorbell. One block.
//
// A pull takes the next slot in the policy's eviction order that this layer is not using. Its old expert stayed a hit
// until now, and the new one is mapped at once: its bytes land before any later kernel can look it up.
// Thread i stands for pair i, and the first pair that chose an expert leads the others.
#include "experts.cuh"

struct Pair {
  int expert;
  int slot;     // of a leader that hit, or -1
  float score;  // of a leader that missed; -1 for other pairs
};

KERNEL(256)
dispatch(const int* ids, const float* weights, const float* source, int rows, int top_k, int width, Jobs* jobs,
         int first_key, int* slot_of, int* owner, int* owner_mirror, const float* scores, const float* pull_counts,
         const int* victims, int victim_count, int* cursor, int most_pulls, int staging, const u32* step_number,
         Mail* mail, float* host_inputs) {
  __shared__ Pair pairs[MAX_PAIRS];
  __shared__ int job_of[MAX_PAIRS], free_slots[MAX_PAIRS];
  __shared__ bool usable[MAX_PAIRS];
  await_turn();
  int i = threadIdx.x, count = rows * top_k;

  // Everything that depends on no other thread is read first, so that the latencies overlap.
  int expert = i < count ? ids[i] : -1;
  int slot = -1;
  int start = 0;
  int victim = -1;
  float score = 0.0f, credit = jobs->credit;
  u32 step = *step_number;
  if (expert >= 0) slot = slot_of[first_key + expert];
  if (mail) {
    start = *cursor;
    if (expert >= 0) score = scores[first_key + expert];
    if (i < min(count, victim_count)) victim = victims[(start + i) % victim_count];
  }
  if (i < count) pairs[i].expert = expert;
  __syncthreads();

  int leader = i;
  for (int j = count - 1; j >= 0 && i < count; --j)
    if (pairs[j].expert == expert) leader = j;
  bool leads = expert >= 0 && leader == i;
  bool hit = leads && slot >= 0;
  bool missed = leads && slot < 0;
  if (i < count) {
    pairs[i].slot = hit ? slot : -1;
    pairs[i].score = missed ? score : -1.0f;
  }
  __syncthreads();

  // Hits are ranked in order, and misses by score: the likeliest to be chosen again are the ones pulled.
  int hits = 0, misses = 0, rank = 0;
  for (int j = 0; j < count; ++j) {
    Pair other = pairs[j];
    hits += other.slot >= 0;
    misses += other.score >= 0;
    rank += hit ? other.slot >= 0 && j < i : other.score > score || (other.score == score && j < i);
    if (other.slot == victim) victim = -1;
  }
  int pulls = 0;
  if (misses) {
    credit += pull_counts[misses];
    pulls = max(0, min(int(floorf(credit + 0.5f)), min(misses, min(most_pulls, victim_count - hits))));
    credit = fminf(fmaxf(credit - pulls, -0.5f), 0.49f);
  }
  int job = hit ? rank : missed && rank < pulls ? hits + rank : -1;
  int pooled = misses - pulls;
  if (i < count) {
    job_of[i] = job;
    usable[i] = victim >= 0;
  }
  __syncthreads();

  bool on_gpu = expert >= 0 && job_of[leader] >= 0;
  if (i < count) jobs->gpu_ids[i] = on_gpu ? expert : -1;
  if (mail) {
    u32 wants = (pooled ? WANTS_POOL : 0) | (pulls && staging ? WANTS_STAGING : 0);
    if (i < count) mail->routed[i] = expert;
    if (i == 0) {
      mail->hits = hits;
      mail->pulls = pulls;
      mail->pooled = pooled;
    }
    if (staging && job >= hits) mail->pulled[job - hits] = expert;
    if (pooled) {
      if (i < count) {
        mail->pool_ids[i] = on_gpu ? -1 : expert;
        mail->weights[i] = weights[i];
      }
      for (int k = 4 * i; k < rows * width; k += 4 * 256) store4(host_inputs + k, load4(source + k));
    }
    __syncthreads();
    if (i == 255) {  // a thread that stands for no pair, so that the fence delays no job
      // Even if nothing is wanted, since the host tallies every record.
      __threadfence_system();
      store_relaxed(&mail->asked, step << WANT_BITS | wants);
    }
  }

  if (pulls) {
    int before = 0;
    for (int j = 0; j < i && victim >= 0; ++j) before += usable[j];
    if (victim >= 0 && before < pulls) free_slots[before] = victim;
    if (victim >= 0 && before == pulls - 1) *cursor = (start + i + 1) % victim_count;
    __syncthreads();
    if (job >= hits) {
      slot = free_slots[job - hits];
      if (owner[slot] >= 0) slot_of[owner[slot]] = -1;
      slot_of[first_key + expert] = slot;
      owner[slot] = owner_mirror[slot] = first_key + expert;
    }
  }
  if (job >= 0) {
    Job& mine = jobs->jobs[job];
    int members = 0;
    for (int j = i; j < count; ++j)
      if (pairs[j].expert == expert && members < rows) mine.pairs[members++] = j;
    mine.slot = slot;
    mine.expert = expert;
    mine.count = members;
  }
  if (i == 0) {
    jobs->hits = hits;
    jobs->pulls = pulls;
    jobs->pooled = pooled;
    jobs->credit = credit;
  }
}
