// A shared library calls the functions of other libraries through a table of pointers. Changing an entry
// there redirects that library's calls, and nobody else's.
#pragma once

#include <string>
#include <vector>

namespace stepkit::memory {

struct Redirection {
  const char* function;
  void* replacement;
};

// Redirects them in order, in the loaded library whose file name begins with `library`. Returns why that
// could not be done, or nothing. A function can be redirected only once.
std::string redirect_imports(const std::string& library, const std::vector<Redirection>& redirections);

}  // namespace stepkit::memory
