// The adapter's entry point.
#include <map>

#include "adapter.h"

namespace lazuli {

torch::Library &library(const char *name_space, DispatchKey key) {
  // Never destroyed: other threads may still be calling operators when the process exits.
  static auto &libraries = *new std::map<std::pair<std::string, DispatchKey>, torch::Library>;
  return libraries.try_emplace({name_space, key}, torch::Library::IMPL, name_space, key, __FILE__, __LINE__)
      .first->second;
}

OperatorHandle find_aten(const std::string &name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name.substr(0, dot)).c_str(),
                                                        overload.c_str());
}

}  // namespace lazuli

// Call once. Returns NULL, or why PyTorch refused.
extern "C" LZ_API const char *lazuli_attach() {
  using namespace lazuli;
  try {
    auto &ops = *new torch::Library(torch::Library::FRAGMENT, "lazuli", std::nullopt, __FILE__, __LINE__);
    register_fallback(ops);
    register_python(ops);
    register_device(ops);
    register_storages(ops);
    register_generators(ops);
    register_tensors(ops);
    register_lowered(ops);
    register_capture(ops);
    register_collectives(ops);
    register_sharding(ops);
    register_autocast(ops);
    register_optimizers(ops);
    register_sparse(ops);
    register_linear();
    register_reroutes();
    return nullptr;
  } catch (const c10::Error &error) {
    static const std::string message = error.what_without_backtrace();
    return message.c_str();
  }
}
