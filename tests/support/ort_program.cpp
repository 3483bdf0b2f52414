// A program that knows ONNX Runtime's C interface, by its slots, and nothing of Kiln.
//
// Each pair of arguments is a way to open a model (path, bytes, packed or registered) and its file, or `cd` and a folder.
// Every model takes x, a row of two floats. Sessions share their options, and stay open to the end.
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

struct ApiBase {
  void *const *(*get_api)(uint32_t);
  const char *(*version)();
};
extern "C" const ApiBase *OrtGetApiBase();

// As in ONNX Runtime's C++ header, this runs before main. The version is the newest that the library has.
static void *const *api = OrtGetApiBase()->get_api(std::stoi(OrtGetApiBase()->version() + 2));

template <class... Arguments> static bool call(int slot, Arguments... arguments) {
  void *status = reinterpret_cast<void *(*)(Arguments...)>(api[slot])(arguments...);
  if (status) std::printf("error: %s\n", reinterpret_cast<const char *(*)(void *)>(api[2])(status));
  return !status;
}

static void release(int slot, void *object) { reinterpret_cast<void (*)(void *)>(api[slot])(object); }

static void *open(void *env, void *options, const std::string &way, const char *file) {
  void *session = nullptr, *other;
  std::ifstream stream(file, std::ios::binary);
  if (way == "bytes") {
    std::string bytes(std::istreambuf_iterator<char>(stream), {});
    call(8, env, bytes.data(), bytes.size(), options, &session);
  } else if (way == "packed") {
    call(166, &other) && call(168, env, file, options, other, &session);
  } else if (way == "registered") {
    auto library = std::filesystem::absolute(file).replace_filename("kernels.so");
    call(10, &other) && call(228, other, library.c_str()) && call(7, env, file, other, &session);
  } else {
    call(7, env, file, options, &session);
  }
  return session;
}

static void run(void *session) {
  float x[] = {-1, 2}, *y;
  int64_t shape[] = {1, 2};
  const char *input = "x", *output = "y";
  void *memory, *given, *result = nullptr;
  if (call(69, 1, 0, &memory) && call(49, memory, x, sizeof x, shape, size_t{2}, 1, &given) &&
      call(9, session, nullptr, &input, &given, size_t{1}, &output, size_t{1}, &result) && call(51, result, &y))
    std::printf("%.9g %.9g\n", y[0], y[1]);
}

int main(int count, char **arguments) {
  void *env, *options;
  std::vector<void *> sessions;
  if (!call(3, 3, "test", &env) || !call(10, &options)) return 1;
  for (int n = 1; n + 1 < count; n += 2) {
    if (std::string(arguments[n]) == "cd") {
      if (chdir(arguments[n + 1])) return 1;
    } else if (void *session = open(env, options, arguments[n], arguments[n + 1])) {
      sessions.push_back(session);
    }
  }
  release(100, options);
  for (void *session : sessions) run(session), release(95, session);
  release(92, env);
}
