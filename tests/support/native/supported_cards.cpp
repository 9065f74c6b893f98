// Takes pairs of a build's architectures and a card's compute capability, and prints the support for each.
#include <iostream>

#include "cuda/architectures.h"

int main(int count, char** words) {
  for (int i = 1; i + 1 < count; i += 2) {
    const int card = std::stoi(words[i + 1]);
    std::cout << static_cast<int>(stepkit::cuda::support_for(words[i], card / 10, card % 10));
  }
}
