#include <metastore/stats.h>

#include <algorithm>
#include <bit>

namespace metastore {

void Histogram::Add(std::uint64_t sample) {
  const std::size_t bucket = sample == 0 ? 0 : std::bit_width(sample - 1);
  ++buckets[std::min(bucket, kBuckets - 1)];
  ++count;
  sum += sample;
}

}  // namespace metastore
