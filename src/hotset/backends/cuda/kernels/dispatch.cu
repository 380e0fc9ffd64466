// Sorts a decode batch's experts into hits, pulls and the pool's share, and rings the doorbell. One block.
//
// It first settles the layer's guesses. Those of which PCIe has begun any chunk have spoilt their victims, which are
// evicted. The whole ones are kept, chosen or not. One may be partial: if chosen, it is the first miss to be pulled.
//
// Any other pull takes the next slot in the policy's eviction order that this layer is not using. Its old expert stayed
// a hit until now, and the new one is mapped at once: `experts_up` sees its bytes land before any kernel reads them.
// Thread i stands for pair i, and the first pair that chose an expert leads the others.
#include "experts.cuh"
#include "link.cuh"

constexpr int EARLY_INPUTS = 4;  // float4s that a thread loads before it knows whether the pool will want them

enum Kind { FOLLOWS, HIT, FORESEEN, MISSED };  // FORESEEN: a guess that PCIe has begun every chunk of

struct alignas(16) Pair {
  int expert;
  Kind kind;
  int slot;     // of a hit
  float score;  // of a miss
};

// Which expert is in which slot.
struct Tables {
  int *slot_of, *owner, *owner_mirror;

  DEVICE void evict(int slot) const {
    if (owner[slot] >= 0) slot_of[owner[slot]] = -1;
  }

  // With a key of -1 the slot is left empty.
  DEVICE void assign(int slot, int key) const {
    if (key >= 0) slot_of[key] = slot;
    owner[slot] = owner_mirror[slot] = key;
  }
};

KERNEL(256)
dispatch(const int* ids, const float* weights, const float* source, int rows, int top_k, int width, Jobs* jobs,
         Link* link, int guess_queue, int ends_step, int first_key, int* slot_of, int* owner, int* owner_mirror,
         const float* scores, const PullCounts* counts, const int* victims, int victim_count, int* cursor,
         int most_pulls, const u8* host, int staging, u8* slots, u64 slot_bytes, const u32* step_number, Mail* mail,
         float* host_inputs) {
  __shared__ Pair pairs[MAX_PAIRS];
  __shared__ int leader_of[MAX_PAIRS], job_of[MAX_PAIRS];
  __shared__ int free_slots[MAX_PAIRS], guessed[MAX_PAIRS], guess_slots[MAX_GUESSES], claimed;
  __shared__ bool usable[MAX_PAIRS + MAX_GUESSES], spent[MAX_PAIRS + MAX_GUESSES], used[MAX_PAIRS];
  await_turn();
  int i = threadIdx.x, count = rows * top_k;
  int window = mail ? min(count + MAX_GUESSES, victim_count) : 0;  // of victims that are looked at
  const Tables tables{slot_of, owner, owner_mirror};

  // Everything that depends on no other thread is read first, so that the latencies overlap.
  int expert = i < count ? ids[i] : -1;
  int slot = -1, start = 0, victim = -1, guesses = 0;
  float score = 0.0f, credit = jobs->credit;
  u32 step = *step_number;
  float weight = i < count ? weights[i] : 0.0f;
  float4 first_inputs[EARLY_INPUTS];
#pragma unroll
  for (int n = 0; n < EARLY_INPUTS; ++n) first_inputs[n] = load4(source + min(4 * (256 * n + i), rows * width - 4));
  if (i == 255) claimed = guess_queue ? withdraw(link, guess_queue) : 0;
  if (guess_queue) {
    guesses = jobs->guesses;
    if (i < count) guessed[i] = jobs->guessed[i];
    if (i < MAX_GUESSES) guess_slots[i] = jobs->guess_slots[i];
  }
  if (expert >= 0) slot = slot_of[first_key + expert];
  if (mail) {
    start = *cursor;
    if (expert >= 0) score = scores[first_key + expert];
    if (i < window) victim = victims[(start + i) % victim_count];
  }
  if (i < count) pairs[i].expert = expert;
  __syncthreads();

  int chunks = chunks_in(slot_bytes);
  int whole = claimed ? claimed / chunks : 0;
  int partial_chunks = claimed - whole * chunks;
  int started = whole + (partial_chunks > 0);
  if (i >= 255 - started && i < 255) tables.evict(guess_slots[254 - i]);  // by threads that have nothing else to do

  int leader = i;
  for (int j = count - 1; j >= 0 && i < count; --j)
    if (pairs[j].expert == expert) leader = j;
  bool leads = expert >= 0 && leader == i;
  int guess = leads ? find(guessed, guesses, expert) : -1;
  bool begun = guess >= 0 && guess < started;
  if (begun) slot = guess_slots[guess];
  if (!begun && contains(guess_slots, started, slot)) slot = -1;
  Kind kind = !leads ? FOLLOWS : begun ? (guess < whole ? FORESEEN : MISSED) : slot >= 0 ? HIT : MISSED;
  if (begun) score = -minus_infinity();
  if (i < count) {
    pairs[i].kind = kind;
    pairs[i].slot = kind == HIT ? slot : -1;
    pairs[i].score = score;
    used[i] = guess >= 0;
    leader_of[i] = leader;
  }
  __syncthreads();

  // Misses are ranked by score, since the likeliest to be chosen again are the ones pulled, and the others in order.
  int hits = 0, foreseen = 0, misses = 0, rank = 0;
  bool partial = false;  // whether the first miss is a partial guess
  for (int j = 0; j < count; ++j) {
    Pair other = pairs[j];
    hits += other.kind == HIT;
    foreseen += other.kind == FORESEEN;
    misses += other.kind == MISSED;
    partial |= other.kind == MISSED && other.score == -minus_infinity();
    rank += other.kind == kind && (kind == MISSED && other.score != score ? other.score > score : j < i);
    if (other.slot == victim) victim = -1;
  }
  int pulls = 0;
  if (misses) {
    int left = partial ? (chunks - partial_chunks) * PULL_STEPS / chunks : PULL_STEPS - 1;
    float wanted = counts->by_misses[left][misses] + foreseen * counts->by_foreseen;
    pulls = take_count(credit, wanted, min(misses, min(most_pulls, victim_count - hits - started + partial)));
  }
  int resumed = partial && pulls;
  int pooled = misses - pulls;
  bool pulled = kind == MISSED && rank < pulls;
  int job = kind == HIT ? rank : pulled ? hits + rank : kind == FORESEEN ? hits + pulls + rank : -1;
  bool spoilt = contains(guess_slots, started, victim);
  if (i < count) job_of[i] = job;
  if (i < window) usable[i] = victim >= 0 && !spoilt;
  __syncthreads();

  bool on_gpu = expert >= 0 && job_of[leader] >= 0;
  if (i < count) jobs->gpu_ids[i] = on_gpu || expert < 0 ? expert : POOLED;
  if (mail) {
    u32 wants = (pooled ? WANTS_POOL : 0) | (pulls && staging ? WANTS_STAGING : 0);
    if (i < count) mail->routed[i] = expert;
    if (i == 128) {
      mail->hits = hits;
      mail->pulls = pulls + foreseen;
      mail->pooled = pooled;
      mail->guesses = guesses;
      mail->guesses_used = rank_among(used, count).y;
      mail->foreseen = foreseen + resumed;
      mail->wasted = whole - foreseen + (resumed ? 0.0f : float(partial_chunks) / chunks);
    }
    if (staging && pulled) mail->pulled[rank] = expert;
    if (pooled) {
      if (i < count) {
        mail->pool_ids[i] = on_gpu ? -1 : expert;
        mail->weights[i] = weight;
      }
#pragma unroll
      for (int n = 0; n < EARLY_INPUTS; ++n)
        if (int k = 4 * (256 * n + i); k < rows * width) store4(host_inputs + k, first_inputs[n]);
      for (int k = 4 * (256 * EARLY_INPUTS + i); k < rows * width; k += 4 * 256)
        store4(host_inputs + k, load4(source + k));
    }
    __syncthreads();
    if (i == 255) {  // a thread that stands for no pair, so that the fence delays no job
      // Even if nothing is wanted, since the host tallies every record.
      __threadfence_system();
      store_relaxed(&mail->asked, step << WANT_BITS | wants);
    }
  }

  if (pulls || started) {
    int place = rank_among(usable, window).x;
    bool taken = i < window && usable[i] && place < pulls - resumed;
    if (taken) free_slots[place] = victim;
    if (i < window) spent[i] = taken || spoilt;
    if (i < started) tables.assign(guess_slots[i], i < whole || resumed ? first_key + guessed[i] : -1);
    __syncthreads();
    auto [spent_before, n_spent] = rank_among(spent, window);
    if (i < window && spent[i] && spent_before == n_spent - 1) *cursor = (start + i + 1) % victim_count;
    int queue = staging ? STAGED_QUEUE : PULL_QUEUE;
    if (pulled && !begun) {
      slot = free_slots[rank - resumed];
      tables.evict(slot);
      tables.assign(slot, first_key + expert);
    }
    if (pulled) {
      link->queues[queue].sources[rank] = u64(host + (staging ? rank : expert) * slot_bytes);
      link->queues[queue].targets[rank] = u64(slots + slot * slot_bytes);
    }
    __syncthreads();
    if (i == 192 && pulls) post(link, queue, pulls, slot_bytes, resumed ? partial_chunks : 0);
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
    jobs->pulls = pulls + foreseen;
    jobs->queued = pulls;
    jobs->pooled = pooled;
    jobs->started = started;
    jobs->credit = credit;
  }
  if (i == 192 && ends_step) link->ended_step = step;
}
