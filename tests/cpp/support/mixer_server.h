// Serves requests from pools as an engine would. Beside the pools it keeps each slot's true states,
// from running that slot's tokens alone in float64, and it holds every call to them.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/fixture.h"
#include "support/mixer_case.h"

namespace dk::test {

// One sequence of a call.
struct Request {
  static constexpr int64_t kSame = -2;

  int64_t slot = 0;  // Read
  int64_t tokens = 1;
  int64_t write = kSame;
  bool fresh = false;
  int64_t rejected = 0;
  Integers token_slots;
  Integers checkpoint_positions, checkpoint_slots;
};

using Requests = std::vector<Request>;

struct Framing {
  bool packed = true;   // Otherwise all requests have one length.
  bool indexed = true;  // Otherwise request n has slot n.
  int64_t unused_before = 0;
  int64_t unused_after = 0;
};

class MixerServer {
 public:
  // A call that `kernel` refuses goes to its back end's choice.
  MixerServer(const MixerCase& spec, KernelRow kernel);

  // Sets up `call` without running it. Tokens that no request computes are NaN.
  void frame(const Requests& requests, const Framing& framing = {});
  // These run a call, and fail the test unless all that it wrote is right and all else is
  // unchanged.
  void run_framed();
  void serve(const Requests& requests, const Framing& framing = {});
  void commit(const Requests& requests, const Framing& framing = {.packed = false});

  // How many of a slot's tokens the interface promises can be rejected.
  [[nodiscard]] int64_t rejectable(int64_t slot) const;
  // The calls that the kernel itself took.
  [[nodiscard]] int taken() const { return taken_; }

  MixerCall call;

 private:
  // A slot's states after each token that can be rejected, and before them. The newest is last.
  using Trail = std::vector<MixerStates>;

  struct Expected {
    Tensor y;
    std::map<int64_t, Trail> slots;
    std::map<int64_t, MixerStates> checkpoints;
  };

  void execute(bool commits);
  void expect_request(const Request& request, int64_t first_token, Expected& expected) const;
  void compare(const MixerOutcome& outcome, Expected& expected, bool commits);
  void expect_states(const std::string& what, const MixerStates& actual,
                     const MixerStates& expected) const;
  void expect_close(const std::string& what, const Tensor& actual, const Tensor& expected) const;
  void expect_kept(const std::string& what, const Tensor& after, const Tensor& before,
                   int64_t slot) const;
  // The pools with their journals applied, in float64.
  [[nodiscard]] MixerStates committed() const;
  [[nodiscard]] MixerStates zeros() const;

  KernelRow kernel_;
  Random random_;
  std::vector<Trail> trails_;
  Requests requests_;
  Framing framing_;
  std::string where_;
  int calls_ = 0;
  int taken_ = 0;
};

class MixerTest : public KernelTest {
 protected:
  using Script = std::function<void(MixerServer&)>;

  // The nearest case that the kernel takes, if it is built for one shape.
  [[nodiscard]] MixerCase fitted(MixerCase spec) const;
  // Runs `script` on a new server for that case.
  void with_server(const MixerCase& spec, const Script& script);
  // The same, and then for bfloat16 KDA in the other state layout.
  void with_servers(MixerCase spec, const Script& script);
};

}  // namespace dk::test
