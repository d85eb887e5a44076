// The entry point on adapters without subgroups, where `exchange` never shuffles.

fn shuffle_xor(x: f32, distance: i32) -> f32 { return x; }
fn shuffle_xor4(x: vec4f, distance: i32) -> vec4f { return x; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  enter(id, thread);
}
