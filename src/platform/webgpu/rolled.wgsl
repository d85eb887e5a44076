// The bound of a loop around loads or stores. With ROLLED, which is for software adapters, the
// compiler cannot know it, and so builds the body once.
fn trips(count: i32) -> i32 { return count + select(0, params.grid_groups >> 31u, ROLLED); }
