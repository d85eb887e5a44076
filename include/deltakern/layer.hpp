// A C++17 owner of a dk_layer. layer.h says what each call does. All throw deltakern::Error.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "deltakern/state.hpp"

namespace deltakern {

class GatedDeltaLayer {
 public:
  GatedDeltaLayer(const dk_layer_config& config, const dk_layer_weights& weights) {
    dk_layer* layer = nullptr;
    check(dk_layer_create(&config, &weights, &layer));
    layer_.reset(layer);
  }

  explicit GatedDeltaLayer(const dk_layer_source& source) {
    dk_layer* layer = nullptr;
    check(dk_layer_load(&source, &layer));
    layer_.reset(layer);
  }

  static GatedDeltaLayer load(const std::string& directory, int64_t index, dk_device device = {}) {
    auto source = make<dk_layer_source>();
    source.directory = directory.c_str();
    source.index = index;
    source.device = device;
    return GatedDeltaLayer(source);
  }

  [[nodiscard]] const dk_layer* get() const { return layer_.get(); }

  [[nodiscard]] dk_layer_config config() const {
    auto result = make<dk_layer_config>();
    check(dk_layer_get_config(get(), &result));
    return result;
  }

  // Views that last as long as the layer.
  [[nodiscard]] dk_layer_weights weights() const {
    auto result = make<dk_layer_weights>();
    check(dk_layer_get_weights(get(), &result));
    return result;
  }

  // `dtype` is that of x. 0: the weights'.
  [[nodiscard]] State make_state(int64_t batch = 1, dk_dtype dtype = 0) const {
    auto config = make<dk_state_config>();
    check(dk_layer_get_state_config(get(), &config));
    config.batch = batch;
    if (dtype != 0) config.dtype = dtype;
    return State(config);
  }

  void forward(State& state, const dk_tensor& x, const dk_tensor& y,
               const dk_call& call = make<dk_call>()) const {
    const dk_layer_args args = args_of(x, y);
    check(dk_layer_forward(get(), state.get(), &args, &call));
  }

  [[nodiscard]] Plan plan(const State& state, const dk_tensor& x, const dk_tensor& y,
                          const dk_call& call = make<dk_call>()) const {
    const dk_layer_args args = args_of(x, y);
    auto result = make<dk_plan>();
    check(dk_layer_forward_plan(get(), state.get(), &args, &call, &result));
    return Plan(result);
  }

 private:
  struct Destroy {
    void operator()(dk_layer* layer) const { dk_layer_destroy(layer); }
  };

  static dk_layer_args args_of(const dk_tensor& x, const dk_tensor& y) {
    auto args = make<dk_layer_args>();
    args.x = &x;
    args.y = &y;
    return args;
  }

  std::unique_ptr<dk_layer, Destroy> layer_;
};

}  // namespace deltakern
