// Paged MLA on a folder of golden files: the shape of a C++ or AscendC test that tilefuzz can drive.
// Build it with: c++ -O2 -std=c++17 -o paged_mla paged_mla.cpp
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

// What manifest.txt says: "input NAME DTYPE SIZE...", the same for "output", and "scalar NAME VALUE".
struct Folder {
  std::string path;
  std::map<std::string, std::string> words;  // a tensor's dtype, or a scalar's value
  std::map<std::string, std::vector<size_t>> shapes;

  explicit Folder(const std::string& folder) : path(folder + "/") {
    std::ifstream manifest(path + "manifest.txt");
    for (std::string line, role, name; std::getline(manifest, line);) {
      std::istringstream fields(line);
      fields >> role >> name;
      fields >> words[name];
      for (size_t size; fields >> size;) shapes[name].push_back(size);
    }
  }

  template <typename T>
  std::vector<T> read(const std::string& name) const {
    size_t count = 1;
    for (size_t size : shapes.at(name)) count *= size;
    std::vector<T> data(count);
    std::ifstream(path + name + ".bin", std::ios::binary).read(reinterpret_cast<char*>(data.data()), count * sizeof(T));
    return data;
  }

  std::vector<float> floats(const std::string& name) const {
    if (words.at(name) == "float32") return read<float>(name);
    if (words.at(name) != "bfloat16") std::exit(77);  // declines the case
    std::vector<float> data;
    for (uint16_t half : read<uint16_t>(name)) {
      const uint32_t bits = uint32_t{half} << 16;
      std::memcpy(&data.emplace_back(), &bits, sizeof bits);
    }
    return data;
  }
};

static float dot(const float* a, const float* b, size_t size) {
  float sum = 0;
  for (size_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: paged_mla FOLDER\n";
    return 2;
  }
  const Folder folder(argv[1]);
  const auto q_nope = folder.floats("q_nope"), q_rope = folder.floats("q_rope");
  const auto k_nope = folder.floats("k_nope_cache"), k_rope = folder.floats("k_rope_cache");
  const auto table = folder.read<int32_t>("block_table"), lengths = folder.read<int32_t>("seq_lens");
  const size_t heads = folder.shapes.at("q_nope")[1], dim = folder.shapes.at("q_nope")[2];
  const size_t rope = folder.shapes.at("q_rope")[2], page_size = folder.shapes.at("k_nope_cache")[1];
  const size_t width = folder.shapes.at("block_table")[1];
  const float scale = std::stof(folder.words.at("scale"));

  std::vector<float> out(q_nope.size());
  for (size_t row = 0; row < lengths.size() * heads; ++row) {
    const size_t seq = row / heads, length = lengths[seq];
    float peak = -INFINITY, total = 0, *result = &out[row * dim];
    for (size_t key = 0; key < length; ++key) {
      const size_t slot = table[seq * width + key / page_size] * page_size + key % page_size;
      const float score = scale * (dot(&q_nope[row * dim], &k_nope[slot * dim], dim) +
                                   dot(&q_rope[row * rope], &k_rope[slot * rope], rope));
      const float new_peak = std::max(peak, score);
      const float shrink = std::exp(peak - new_peak), weight = std::exp(score - new_peak);
      for (size_t i = 0; i < dim; ++i) result[i] = result[i] * shrink + weight * k_nope[slot * dim + i];
      total = total * shrink + weight;
      peak = new_peak;
    }
    for (size_t i = 0; i < dim; ++i) result[i] /= std::max(total, 1.0f);
  }
  std::ofstream(folder.path + "out.bin", std::ios::binary)
      .write(reinterpret_cast<const char*>(out.data()), out.size() * sizeof(float));
}
