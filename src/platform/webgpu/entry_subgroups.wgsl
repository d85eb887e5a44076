// The entry point on adapters with subgroups. In a workgroup of one dimension they are runs of
// neighbouring threads.

fn shuffle_xor(x: f32, distance: i32) -> f32 { return subgroupShuffleXor(x, u32(distance)); }
fn shuffle_xor4(x: vec4f, distance: i32) -> vec4f { return subgroupShuffleXor(x, u32(distance)); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32,
        @builtin(subgroup_size) lanes: u32) {
  subgroup_lanes = i32(lanes);
  enter(id, thread);
}
