// torch's own operators on the simulated cards: the CPU's kernels, under CUDA's rules.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <set>

#include "simulator.h"

namespace simulator {
namespace {

using at::Tensor;
using c10::Device, c10::IValue;
using torch::jit::Stack;

// The host must know their result, or its size.
const std::set<std::string> kSynchronizing = {"aten::_local_scalar_dense", "aten::_unique2",
                                              "aten::equal", "aten::masked_select",
                                              "aten::nonzero"};
// On the CPU these have no kernel of their own, but choose one by the device.
const std::set<std::string> kChooseByDevice = {"aten::convolution", "aten::convolution_backward",
                                               "aten::copy_"};

template <class Visit>
void for_each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList()) {
    for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

void relabel(const c10::Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

// Changes the device that a tensor claims, and moves nothing.
void relabel(const Tensor& tensor, Device device) {
  struct Access : c10::TensorImpl {
    static auto field() { return &Access::device_opt_; }
  };
  c10::TensorImpl* implementation = tensor.unsafeGetTensorImpl();
  implementation->_change_backend_component_keys(device);
  implementation->*Access::field() = device;
  if (tensor.has_storage()) relabel(implementation->unsafe_storage(), device);
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// CUDA's kernels take some tensors from the CPU: numbers, indices, and the two ends of a copy.
bool may_be_on_the_cpu(const std::string& name, const c10::Argument& argument,
                       const Tensor& tensor) {
  if (name == "aten::copy_" || name == "aten::fill_" || argument.name() == "indices") return true;
  if (name == "aten::cat") return tensor.numel() == 0;
  const bool reads_pointers = name.starts_with("aten::_amp_") || name == "aten::equal" ||
                              (name.starts_with("aten::_fused_") && argument.name() != "lr");
  return tensor.dim() == 0 && !is_written(argument) && !reads_pointers;
}

// The card that a call runs on. Throws where CUDA would.
Device check_devices(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> values) {
  std::optional<Device> card;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isDevice() && values[i].toDevice().is_cuda() &&
        values[i].toDevice().has_index()) {
      card = values[i].toDevice();
    }
    TORCH_CHECK(!values[i].isGenerator(), "Expected a 'cuda' device type for generator");
    for_each_tensor(values[i], [&](const Tensor& tensor) {
      if (tensor.is_cuda() && !card) card = tensor.device();
      const bool fits = tensor.is_cuda()
                            ? tensor.device() == *card || schema.name() == "aten::copy_"
                            : may_be_on_the_cpu(schema.name(), schema.arguments()[i], tensor);
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but ", schema.name(),
                  " got ", schema.arguments()[i].name(), " on ", tensor.device());
    });
  }
  if (schema.name() == "aten::_amp_foreach_non_finite_check_and_unscale_") {
    for_each_tensor(values[0], [](const Tensor& tensor) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          tensor.scalar_type() != c10::kBFloat16,
          "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'");
    });
  }
  return card.value_or(Device(c10::kCUDA, current_card()));
}

// The arguments pass for CPU tensors while the kernel runs, and its new results for the card's.
void run_on_the_cpu(const c10::OperatorHandle& op, Stack* stack, Device card) {
  struct Restore {
    std::vector<std::pair<Tensor, Device>> labels;
    ~Restore() {
      for (const auto& [tensor, device] : labels) relabel(tensor, device);
    }
  } restore;
  std::set<const c10::TensorImpl*> given;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isDevice()) *value = Device(c10::kCPU);
    if (value->isStorage()) relabel(value->toStorage(), c10::kCPU);  // `set_` labels it again.
    for_each_tensor(*value, [&](const Tensor& tensor) {
      given.insert(tensor.unsafeGetTensorImpl());
      if (tensor.is_cuda()) restore.labels.emplace_back(tensor, tensor.device());
    });
  }
  for (const auto& [tensor, _] : restore.labels) relabel(tensor, c10::kCPU);
  const AllocatingOn allocating(card.index());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (const IValue& result : torch::jit::last(*stack, op.schema().returns().size())) {
    for_each_tensor(result, [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.layout() == c10::kStrided, "The simulated card has no sparse tensors.");
      if (!given.count(tensor.unsafeGetTensorImpl())) restore.labels.emplace_back(tensor, card);
    });
  }
}

// Until the host waits for it, the target holds NaN.
void start_copy_to_the_host(const c10::OperatorHandle& op, Stack* stack, Device card) {
  IValue& argument = *(stack->end() - 3);
  const Tensor target = argument.toTensor(), on_its_way = at::empty_like(target);
  argument = on_its_way;
  run_on_the_cpu(op, stack, card);
  stack->back() = target;
  const c10::InferenceMode leaves_versions_alone;
  const Tensor alias = target.variable_data();
  alias.fill_(target.is_floating_point() ? at::Scalar(NAN) : at::Scalar(true));
  when_waited_for(card.index(), [=] {
    const c10::InferenceMode leaves_versions_alone;
    alias.copy_(on_its_way);
  });
}

// A captured call writes nothing until the replay. Its new results are made now, for their shapes.
void capture_call(const c10::OperatorHandle& op, Stack* stack, Device card) {
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  if (schema.is_mutable()) {
    torch::jit::drop(*stack, arguments.size());
    for (size_t i = 0, results = 0; i < arguments.size(); ++i) {
      if (is_written(schema.arguments()[i]) && results++ < schema.returns().size()) {
        stack->push_back(arguments[i]);
      }
    }
  } else {
    run_on_the_cpu(op, stack, card);
  }
  const bool only_allocates = schema.name().starts_with("aten::empty");
  capture([=, results = torch::jit::last(*stack, schema.returns().size()).vec()] {
    const c10::InferenceMode leaves_versions_alone;
    Stack again = arguments;
    if (!only_allocates) run_on_the_cpu(op, &again, card);
    for (size_t i = 0; !only_allocates && i < results.size(); ++i) {
      results[i].toTensor().variable_data().copy_(again[i].toTensor());
    }
  });
}

void run_on_a_card(const c10::OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  const auto values = torch::jit::last(*stack, op.schema().arguments().size());
  const Device card = check_devices(op.schema(), values);
  const bool is_copy = name == "aten::copy_";
  const bool to_host = (is_copy || name == "aten::fill_") && values[0].toTensor().is_cpu();
  const bool from_host = is_copy && values[1].toTensor().is_cpu();
  const bool non_blocking = is_copy && values[2].toBool();
  if (kSynchronizing.count(name) || ((to_host || from_host) && !non_blocking)) {
    synchronize(card.index(), name.c_str());
  }
  if (is_capturing()) {
    capture_call(op, stack, card);
  } else if (to_host && non_blocking) {
    start_copy_to_the_host(op, stack, card);
  } else {
    run_on_the_cpu(op, stack, card);
  }
}

}  // namespace

// Once torch has registered its operators. One that has no CPU kernel stays an error of torch's.
extern "C" void simulated_install() {
  install_allocators();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, "", 0);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!name.name.starts_with("aten::") || !op ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      continue;
    }
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || kChooseByDevice.count(name.name)) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&run_on_a_card>());
    }
  }
}

}  // namespace simulator
