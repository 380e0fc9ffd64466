#include "experts/disk.hpp"

#include <algorithm>
#include <system_error>

#include "system/trace.hpp"

namespace hotset {
namespace {

constexpr size_t kSector = os::kReadAlignment;
constexpr int kParts = 3;

size_t whole_sectors(size_t bytes) { return (bytes + kSector - 1) / kSector * kSector; }

// Says what is wrong with a read that has ended, or nothing. A write changes a file's time before its bytes, so bytes
// read before this check passes are the old ones.
std::string fault_of(const os::Reads::Read& read, int64_t bytes) {
  const os::File::Fate fate = read.file->fate();
  if (fate == os::File::Fate::kGone) return "the file was moved or deleted. Put it back, or load the model again";
  if (fate == os::File::Fate::kChanged) return "the file has changed. Load the model again";
  if (bytes < 0) return std::generic_category().message(-bytes) + ". Check the disk";
  return bytes < int64_t(read.size) ? "the file ends too soon. Download or convert it again" : "";
}

}  // namespace

Disk::Disk(Directory& directory, const std::vector<std::string>& paths, bool direct, Tables tables)
    : directory_(directory),
      tables_(tables),
      reads_(kParts * kMostReading),
      slots_(tables.owner.size()),
      slot_of_(tables.probs.size(), kEmpty) {
  require(tables.uses.size() == tables.probs.size(), "the tables differ in length");
  std::ranges::fill(tables_.owner, kEmpty);
  for (const std::string& path : paths) {
    try {
      files_.emplace_back(path, direct && reads_.overlapping());
    } catch (const std::system_error& error) {
      throw ReadError(path + ": cannot open the model (" + error.code().message() + "). Check the path.");
    }
  }
}

size_t Disk::padded_bytes(size_t bytes) { return whole_sectors(bytes) + kSector; }

bool Disk::direct() const { return std::ranges::all_of(files_, &os::File::direct); }

void Disk::add_layer(int first, int count, uint8_t* memory, size_t slot_bytes, std::span<const Extent> extents) {
  Directory::Layer& entry = directory_.layers.at(layers_.size());
  const int experts = std::ssize(entry.blobs);
  const int first_key = std::ssize(layers_) * experts;
  require(std::ssize(extents) == kParts * experts && first_key + experts <= std::ssize(slot_of_) && first >= 0 &&
              count > 0 && first + count <= std::ssize(slots_),
          "a layer does not fit the tables");
  entry.shifts.resize(experts);
  size_t used = 0;  // bytes of a slot
  for (int part = 0; part < kParts; ++part) {
    for (int expert = 0; expert < experts; ++expert) {
      const auto [file, offset] = extents[kParts * expert + part];
      require(file >= 0 && file < std::ssize(files_) && offset >= 0, "an expert is in no file");
      entry.shifts[expert][part] = used + offset % kSector - entry.offsets[part];
    }
    used += padded_bytes(entry.part_bytes(part));
  }
  require(used <= slot_bytes && (reinterpret_cast<uintptr_t>(memory) | slot_bytes) % kSector == 0,
          "slots are too small, or not aligned");
  layers_.push_back({first_key, first, count, memory, slot_bytes, {extents.begin(), extents.end()}});
}

void Disk::visit(int layer, std::span<const int> experts, const Use& use) {
  try {
    run_waves(layer, experts, use);
  } catch (...) {
    abandon_visit();
    throw;
  }
}

void Disk::run_waves(int layer, std::span<const int> experts, const Use& use) {
  const int first_key = layers_[layer].first_key;
  std::vector<int> absent, wave;
  for (const int expert : experts) {
    (holds(layer, expert) ? ready_ : absent).push_back(expert);
    if (holds(layer, expert)) slots_[slot_of_[first_key + expert]].held = true;
  }
  if (reading_) reading_since_ = Clock::now();
  counters.uses += experts.size();
  counters.misses += absent.size();

  auto next = absent.begin();
  for (size_t left = experts.size(); left > 0;) {
    if (reading_) collect({});
    for (; failure_.empty() && next != absent.end() && reading_ < kMostReading; ++next) {
      const int slot = choose_victim(layer);
      if (slot == kEmpty) break;
      start(layer, *next, slot);
    }
    if (failure_.empty() && ready_.empty()) await_any();
    if (!failure_.empty()) throw ReadError(failure_);

    // The latest first: they are the likeliest victims, so using them frees slots that cost nothing to give up.
    wave.assign(ready_.end() - std::min<size_t>(ready_.size(), kMostReading), ready_.end());
    ready_.resize(ready_.size() - wave.size());
    if (!wave.empty()) use(wave);
    for (const int expert : wave) slots_[slot_of_[first_key + expert]].held = false;
    left -= wave.size();
  }
}

// The slot whose expert is expected back last. experts/replay.py has the same rule, for replaying traces.
int Disk::choose_victim(int layer) const {
  const int first = layers_[layer].first_slot;
  const int layers = std::ssize(layers_);
  int victim = kEmpty;
  float longest = 0;
  for (int index = first; index < first + layers_[layer].slots; ++index) {
    const Slot& slot = slots_[index];
    if (slot.held || slot.parts_due) continue;
    const int key = tables_.owner[index];
    if (key == kEmpty) return index;
    const int ahead = slot.layer > layer ? slot.layer - layer : slot.layer - layer + layers;
    const float prob = tables_.probs[key] + tables_.gain * tables_.uses[key];
    const float wait = ahead + layers * (1 / prob - 1);
    if (wait > longest || victim == kEmpty) {
      longest = wait;
      victim = index;
    }
  }
  return victim;
}

uint8_t* Disk::address(int slot) const {
  const Layer& layer = layers_[slots_[slot].layer];
  return layer.memory + (slot - layer.first_slot) * layer.slot_bytes;
}

// The read of one matrix, with exactly the bytes that must arrive: from the start of a sector to the end of the matrix.
os::Reads::Read Disk::read_of(int slot, int part) const {
  const int layer = slots_[slot].layer, expert = slots_[slot].expert;
  const Directory::Layer& entry = directory_.layers[layer];
  const auto [file, offset] = layers_[layer].extents[kParts * expert + part];
  const size_t lead = offset % kSector;
  uint8_t* target = address(slot) + entry.offsets[part] + entry.shifts[expert][part] - lead;
  return {&files_[file], offset - lead, lead + entry.part_bytes(part), target, uint64_t(kParts * slot + part)};
}

void Disk::start(int layer, int expert, int index) {
  const trace::Span span("disk wait");
  Slot& slot = slots_[index];
  if (tables_.owner[index] != kEmpty) {
    directory_.layers[slot.layer].blobs[slot.expert] = nullptr;
    slot_of_[key(slot)] = tables_.owner[index] = kEmpty;
  }
  slot = {.layer = layer, .expert = expert, .parts_due = kParts, .held = true, .sound = true};
  const auto began = Clock::now();
  if (reading_++ == 0) reading_since_ = began;
  for (int part = 0; part < kParts; ++part) {
    os::Reads::Read read = read_of(index, part);
    read.size = whole_sectors(read.size);
    reads_.start(read);
  }
  counters.waiting += Clock::now() - began;
}

void Disk::collect(Clock::duration patience) {
  const trace::Span span("disk wait");
  const auto began = Clock::now();
  for (const auto [tag, bytes] : reads_.collect(patience)) {
    const int index = tag / kParts;
    Slot& slot = slots_[index];
    const os::Reads::Read read = read_of(index, tag % kParts);
    counters.bytes += std::max<int64_t>(bytes, 0);
    // Before it waits, a visit collects what ended while it computed.
    if (patience.count() > 0) counters.awaited += std::max<int64_t>(bytes, 0);
    if (const std::string fault = slot.sound ? fault_of(read, bytes) : ""; !fault.empty()) {
      slot.sound = false;
      fail(*read.file, fault);
    }
    if (--slot.parts_due == 0) land(index);
  }
  counters.waiting += Clock::now() - began;
}

void Disk::land(int index) {
  const Slot& slot = slots_[index];
  if (--reading_ == 0) counters.reading += Clock::now() - reading_since_;
  if (!slot.sound) return;
  directory_.layers[slot.layer].blobs[slot.expert] = address(index);
  tables_.owner[index] = key(slot);
  slot_of_[key(slot)] = index;
  ready_.push_back(slot.expert);
}

// Waits until another slot has all its parts. Time passes in small ticks only, so that being suspended does not count
// against the disk.
void Disk::await_any() {
  constexpr std::chrono::seconds kTick{1};
  const int before = reading_;
  for (Clock::duration left = kPatience; reading_ == before;) {
    if (left.count() <= 0) return fail(files_.front(), "the disk does not answer. Check it");
    const auto began = Clock::now();
    collect(kTick);
    left -= std::min<Clock::duration>(Clock::now() - began, kTick);
  }
}

// Disowns the reads still under way. Their slots stay out of use until a later visit sees them end.
void Disk::abandon_visit() {
  for (Slot& slot : slots_) slot.held = slot.sound = false;
  ready_.clear();
  failure_.clear();
}

void Disk::fail(const os::File& file, const std::string& cause) {
  if (failure_.empty()) failure_ = file.path() + ": cannot read an expert from disk: " + cause + ".";
}

}  // namespace hotset
