//! Serves two sequences on the CPU: prefill, draft tokens, a roll-back, then batched decode. The
//! outputs must be those of the reference back end on the accepted text alone.

use deltakern::{Context, DecayForm, GateForm, Mixer, Pools, Result, Tensor, TensorMut, Tokens};

const KEY_HEADS: usize = 2;
const HEADS: usize = 4;
const DIM: usize = 16;
const WIDTH: usize = 4;
const CHANNELS: usize = (2 * KEY_HEADS + HEADS) * DIM;
const OUTPUTS: usize = HEADS * DIM;
const SLOTS: usize = 3;
const JOURNAL: usize = 4;

/// Stands in for a model's weights and projections: values in [-1, 1) that depend on the seed.
fn noise(count: usize, mut seed: u32) -> impl Iterator<Item = f32> {
    (0..count).map(move |_| {
        seed = (seed ^ (seed >> 15)).wrapping_mul(2654435761).wrapping_add(1);
        (seed >> 8) as f32 / (1 << 23) as f32 - 1.0
    })
}

/// Runs the mixer on ids of tokens, packed one sequence after another.
fn mix(
    mixer: &Mixer,
    context: &mut Context,
    ids: &[u32],
    cu_seqlens: &[i32],
    pools: Option<&mut Pools>,
) -> Result<Vec<f32>> {
    let project = |size, part| ids.iter().flat_map(|id| noise(size, 4 * id + part)).collect();
    let [qkv, z, a, b]: [Vec<f32>; 4] =
        [project(CHANNELS, 0), project(OUTPUTS, 1), project(HEADS, 2), project(HEADS, 3)];
    let count = ids.len();
    let mut tokens = Tokens::new(
        Tensor::new(&qkv, &[1, count, CHANNELS])?,
        Tensor::new(&z, &[1, count, HEADS, DIM])?,
        Tensor::new(&a, &[1, count, HEADS])?,
        Tensor::new(&b, &[1, count, HEADS])?,
    );
    tokens.cu_seqlens = Some(Tensor::new(cu_seqlens, &[cu_seqlens.len()])?);
    let mut y = vec![0.0; count * OUTPUTS];
    mixer.run(context, &tokens, &mut TensorMut::new(&mut y, &[1, count, HEADS, DIM])?, pools)?;
    Ok(y)
}

fn main() -> Result<()> {
    let conv_weight: Vec<f32> = noise(CHANNELS * WIDTH, 12345).collect();
    let mut mixer = Mixer::new(Tensor::new(&conv_weight, &[CHANNELS, WIDTH])?, KEY_HEADS);
    mixer.a_log = Some(Tensor::new(&[-4f32, -3.0, -2.0, -1.0], &[HEADS])?);
    mixer.dt_bias = Some(Tensor::new(&[0f32; HEADS], &[HEADS])?);
    mixer.decay_form = DecayForm::Softplus;
    mixer.gate_form = GateForm::Sigmoid;

    let width = Mixer::journal_width(KEY_HEADS, HEADS, DIM, DIM, false)?;
    let mut state = vec![0f32; SLOTS * HEADS * DIM * DIM];
    let mut history = vec![0f32; SLOTS * CHANNELS * (WIDTH - 1)];
    let mut journal = vec![0f32; SLOTS * KEY_HEADS * JOURNAL * width];
    let mut context = Context::default();

    // For each call and sequence: how many tokens it gets, and how many of them are accepted.
    let mut calls = vec![([37, 13], [37, 13]), ([3, 3], [2, 0])];
    calls.extend([([1, 1], [1, 1]); 6]);
    let mut texts = [(Vec::new(), Vec::new()), (Vec::new(), Vec::new())];
    let mut rejected = [0i32; 2];
    let mut new_ids = 1..;
    for (lengths, accepted) in calls {
        let mut pools = Pools::new(
            TensorMut::new(&mut state, &[SLOTS, HEADS, DIM, DIM])?,
            TensorMut::new(&mut history, &[SLOTS, CHANNELS, WIDTH - 1])?,
        );
        pools.read_slots = Some(Tensor::new(&[2i32, 0], &[2])?);
        pools.journal = Some(TensorMut::new(&mut journal, &[SLOTS, KEY_HEADS, JOURNAL, width])?);
        pools.rejected = Some(Tensor::new(&rejected, &[2])?);

        let starts = [0, lengths[0], lengths[0] + lengths[1]];
        let ids: Vec<u32> = new_ids.by_ref().take(starts[2]).collect();
        let cu_seqlens = starts.map(|start| start as i32);
        let y = mix(&mixer, &mut context, &ids, &cu_seqlens, Some(&mut pools))?;
        for (n, (text, outputs)) in texts.iter_mut().enumerate() {
            text.extend_from_slice(&ids[starts[n]..][..accepted[n]]);
            outputs.extend_from_slice(&y[starts[n] * OUTPUTS..][..accepted[n] * OUTPUTS]);
            // The roll-back is an argument of the next call.
            rejected[n] = (lengths[n] - accepted[n]) as i32;
        }
    }

    let mut reference = Context::default().with_backend("reference")?;
    for (n, (text, outputs)) in texts.iter().enumerate() {
        let expected = mix(&mixer, &mut reference, text, &[0, text.len() as i32], None)?;
        let difference: f32 = expected.iter().zip(outputs).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (difference / expected.iter().map(|a| a * a).sum::<f32>()).sqrt();
        println!("sequence {n}: {} tokens, relative error {error:.1e}", text.len());
        assert!(error < 1e-5);
    }
    Ok(())
}
