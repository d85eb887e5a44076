// A C++17 owner of a dk_state. state.h says what each call does. All throw deltakern::Error.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "deltakern/deltakern.hpp"

namespace deltakern {

// It can be moved. A copy needs a stream, so it is spelt `clone`.
class State {
 public:
  explicit State(const dk_state_config& config) {
    dk_state* state = nullptr;
    check(dk_state_create(&config, &state));
    state_.reset(state);
  }

  [[nodiscard]] dk_state* get() { return state_.get(); }
  [[nodiscard]] const dk_state* get() const { return state_.get(); }

  [[nodiscard]] dk_state_config config() const {
    auto result = make<dk_state_config>();
    check(dk_state_get_config(get(), &result));
    return result;
  }

  [[nodiscard]] int64_t offset() const {
    int64_t result = 0;
    check(dk_state_get_offset(get(), &result));
    return result;
  }

  void set_offset(int64_t offset) { check(dk_state_set_offset(get(), offset)); }
  void reset(void* stream = nullptr) { check(dk_state_reset(get(), stream)); }

  void convolve(const dk_causal_conv_args& args, const dk_call& call = make<dk_call>()) {
    check(dk_state_convolve(get(), &args, &call));
  }

  void execute(const dk_delta_rule_args& args, const dk_call& call = make<dk_call>()) {
    check(dk_state_execute(get(), &args, &call));
  }

  void mix(const dk_mixer_args& args, const dk_call& call = make<dk_call>()) {
    check(dk_state_mix(get(), &args, &call));
  }

  [[nodiscard]] Plan plan(const dk_causal_conv_args& args,
                          const dk_call& call = make<dk_call>()) const {
    return plan_with(dk_state_convolve_plan, args, call);
  }

  [[nodiscard]] Plan plan(const dk_delta_rule_args& args,
                          const dk_call& call = make<dk_call>()) const {
    return plan_with(dk_state_execute_plan, args, call);
  }

  [[nodiscard]] Plan plan(const dk_mixer_args& args, const dk_call& call = make<dk_call>()) const {
    return plan_with(dk_state_mix_plan, args, call);
  }

  [[nodiscard]] State clone(void* stream = nullptr) const {
    State copy(config());
    copy.restore(*this, stream);
    return copy;
  }

  void restore(const State& snapshot, void* stream = nullptr) {
    check(dk_state_copy(get(), snapshot.get(), stream));
  }

  [[nodiscard]] dk_tensor recurrent() const { return tensors().first; }
  [[nodiscard]] dk_tensor history() const { return tensors().second; }

  void export_to(const dk_tensor& recurrent, const dk_tensor& history,
                 void* stream = nullptr) const {
    check(dk_state_export(get(), &recurrent, &history, stream));
  }

  void import_from(const dk_tensor& recurrent, const dk_tensor& history, int64_t offset,
                   void* stream = nullptr) {
    check(dk_state_import(get(), &recurrent, &history, offset, stream));
  }

 private:
  struct Destroy {
    void operator()(dk_state* state) const { dk_state_destroy(state); }
  };

  template <class Function, class Args>
  Plan plan_with(Function function, const Args& args, const dk_call& call) const {
    auto result = make<dk_plan>();
    check(function(get(), &args, &call, &result));
    return Plan(result);
  }

  [[nodiscard]] std::pair<dk_tensor, dk_tensor> tensors() const {
    std::pair<dk_tensor, dk_tensor> views;
    check(dk_state_get_tensors(get(), &views.first, &views.second));
    return views;
  }

  std::unique_ptr<dk_state, Destroy> state_;
};

}  // namespace deltakern
