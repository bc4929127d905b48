// The Python bindings. Kernel calls are recorded into a Program, which replays them without the
// GIL.
//
// Memory is passed by address. octavo_kernels/cpu.py checks the shapes and keeps the tensors alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <type_traits>

#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "ops.h"
#include "thread_pool.h"

namespace nb = nanobind;
using namespace octavo;

namespace {

// Lists the instruction sets that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(OCTAVO_X86)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512vnni);
    found.push_back(&avx512);
  }
  // Every CPU with both also has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neondot);
#elif defined(__APPLE__)
  found.push_back(&neondot);
#endif
  found.push_back(&neon);
#endif
  found.push_back(&portable);
  return found;
}

// The kernels of one instruction set, and the thread pool that runs them.
struct Executor {
  const Kernels& kernels;
  ThreadPool pool;

  Executor(const std::string& name, const std::vector<CpuSet>& threads)
      : kernels(find(name)), pool(threads) {}

  static const Kernels& find(const std::string& name) {
    for (const Kernels* kernels : supported_kernels())
      if (name == kernels->name) return *kernels;
    throw std::invalid_argument("this CPU cannot run the kernels " + name);
  }
};

// A recorded list of kernel calls: the CPU's counterpart of a CUDA graph.
struct Program {
  Executor& executor;
  std::vector<Stage> stages;

  explicit Program(Executor& executor) : executor(executor) {}

  template <class Args>
  void add(const Kernel<Args>& kernel, const Args& args) {
    stages.push_back({
        [&kernel, args] { return kernel.tasks(args); },
        [&kernel, args](Task& task) { kernel.run(args, task); },
        kernel.scratch_bytes ? kernel.scratch_bytes(args) : 0,
        kernel.commits,
    });
    if constexpr (std::is_same_v<Args, Linear>)
      if (kernel.commits && !args.routing.experts)  // a GEMM, not the copy of its input
        stages.back().stream = args.weight.data, stages.back().stream_bytes = args.weight.bytes;
  }
};

// A struct's field as Python passes it: pointers are integers.
template <class T>
struct Field {
  using Passed = T;
  static T from(T value) { return value; }
};
template <class T>
struct Field<T*> {
  using Passed = uintptr_t;
  static T* from(uintptr_t address) { return reinterpret_cast<T*>(address); }
};

// Binds a struct's constructor. `Fields` are the types of its fields, in order.
template <class Struct, class... Fields>
void bind_struct(nb::module_& module, const char* name) {
  nb::class_<Struct>(module, name)
      .def("__init__", [](Struct* self, typename Field<Fields>::Passed... fields) {
        new (self) Struct{Field<Fields>::from(fields)...};
      });
}

// Binds a method of Program that records one kernel. `Fields` are those of its argument struct.
template <class... Fields, class Args>
void bind_op(nb::class_<Program>& program, const char* name, Kernel<Args> Kernels::* kernel) {
  program.def(name, [kernel](Program& self, typename Field<Fields>::Passed... fields) {
    self.add(self.executor.kernels.*kernel, Args{Field<Fields>::from(fields)...});
  });
}

}  // namespace

NB_MODULE(_native, module) {
  using Bytes = uint8_t*;
  using Halves = uint16_t*;
  using Floats = float*;
  using Ints = int32_t*;

  // A server's engine lives until its process ends.
  nb::set_leak_warnings(false);

  module.def("supported", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.attr("GROUP") = kGroup;
  module.attr("PAGE_SLOTS") = kPageSlots;
  module.attr("PADDING") = kPadding;

  nb::enum_<Format>(module, "Format")
      .value("fp8", Format::fp8)
      .value("int8", Format::int8)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("float32", Format::float32);

  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("fp8", CacheFormat::fp8)
      .value("int16", CacheFormat::int16)
      .value("float32", CacheFormat::float32);

  nb::enum_<Gate>(module, "Gate")
      .value("none", Gate::none)
      .value("silu", Gate::silu)
      .value("gelu", Gate::gelu)
      .value("clamped_silu", Gate::clamped_silu)
      .value("sigmoid", Gate::sigmoid)
      .value("relu", Gate::relu);

  bind_struct<Rows, Floats, int, int, Ints>(module, "Rows");
  bind_struct<Columns, Floats, int, int, int, int, Ints>(module, "Columns");
  bind_struct<LowBit, int, int, bool, bool, Bytes, Ints, Ints>(module, "LowBit");
  bind_struct<Weight, Format, Bytes, size_t, Floats, Floats, int, int, Gate, bool, LowBit>(
      module, "Weight");
  bind_struct<Routing, int, int, Ints, Floats, Ints, Ints>(module, "Routing");
  bind_struct<Cache, CacheFormat, Bytes, size_t, int, int, int, int, float, float>(module, "Cache");
  bind_struct<Batch, Ints, Ints, Ints, Ints, Ints, Ints, Ints, Ints, Ints>(module, "Batch");
  bind_struct<States, Floats, size_t>(module, "States");

  nb::class_<Executor>(module, "Executor")
      .def(nb::init<const std::string&, const std::vector<CpuSet>&>())
      .def_prop_ro("lanes", [](const Executor& self) { return self.kernels.lanes; });

  nb::class_<Program> program(module, "Program");
  program.def(nb::init<Executor&>(), nb::keep_alive<1, 2>());
  program.def(
      "run", [](Program& self) { self.executor.pool.run(self.stages); },
      nb::call_guard<nb::gil_scoped_release>());
  bind_op<Format, Format, Bytes, Bytes, Floats, int, int, int, int>(program, "quantize",
                                                                    &Kernels::quantize);
  bind_op<Weight, int, Bytes, Floats, Floats, Halves, Halves, int8_t*>(program, "pack",
                                                                       &Kernels::pack);
  bind_op<Weight, int, Bytes, Floats, Floats, Halves, Halves, int8_t*>(program, "low_bit_pack",
                                                                       &Kernels::low_bit_pack);
  bind_op<Rows, Weight, Ints, Ints>(program, "low_bit_embed", &Kernels::low_bit_embed);
  bind_op<Rows, Weight, Ints, Ints>(program, "embed", &Kernels::embed);
  bind_op<Rows, Rows, Ints>(program, "gather", &Kernels::gather);
  bind_op<Rows, Rows, Floats, Floats, float, float>(program, "rms_norm", &Kernels::rms_norm);
  bind_op<Rows, float, float>(program, "scale", &Kernels::scale);
  bind_op<Rows, Rows, Rows, Gate>(program, "add_and_gate", &Kernels::add_and_gate);
  bind_op<Columns, Columns, Floats, float, Columns, Gate>(program, "norm_and_gate",
                                                          &Kernels::norm_and_gate);
  for (auto [name, kernel] :
       {std::pair("gemm_input", &Kernels::gemm_input), std::pair("gemm", &Kernels::gemm),
        std::pair("low_bit_gemm_input", &Kernels::low_bit_gemm_input),
        std::pair("low_bit_gemm", &Kernels::low_bit_gemm)})
    bind_op<Rows, Rows, Weight, uint32_t*, Routing, int, int>(program, name, kernel);
  bind_op<Routing, Rows, bool, bool, Floats, Floats, int, int, float>(program, "moe_top_k",
                                                                      &Kernels::moe_top_k);
  bind_op<Routing, Rows, bool, bool, Floats, Floats, int, int, float>(program, "moe_sort",
                                                                      &Kernels::moe_sort);
  bind_op<Rows, Rows, Routing, Floats, Rows>(program, "moe_sum", &Kernels::moe_sum);
  bind_op<Rows, Ints, Floats, float>(program, "rope_cos_sin", &Kernels::rope_cos_sin);
  bind_op<Rows, Floats, int, int, Floats, Floats, float, Cache, Batch, float, int>(
      program, "rotary", &Kernels::rotary);
  for (auto [name, kernel] : {std::pair("attention", &Kernels::attention),
                              std::pair("merge_spans", &Kernels::merge_spans)})
    bind_op<Rows, Rows, Cache, Batch, int, float, float, Floats, int, Floats, size_t>(program, name,
                                                                                      kernel);
  bind_op<Rows, Rows, States, Batch, int, Floats, Floats, bool>(program, "causal_conv1d",
                                                                &Kernels::causal_conv1d);
  bind_op<Rows, Rows, Rows, States, Batch, int, int, int, int, Floats, Floats, Floats, float,
          float>(program, "selective_scan", &Kernels::selective_scan);
  bind_op<Rows, Rows, Rows, States, Batch, int, int, int, int, Floats, Floats>(
      program, "gated_delta_rule", &Kernels::gated_delta_rule);
  bind_op<Ints, Rows, Floats, Floats, Ints, uint64_t*>(program, "sample", &Kernels::sample);
}
