//! The crate on a GPU, against the float64 reference on the host.

mod driver;

use deltakern::*;
use driver::Buffer;
use std::ptr;

const HIDDEN: usize = 64;
const SIZE: usize = 32; // K and V, of one key head and one value head.
const CHANNELS: usize = 3 * SIZE;
const TOKENS: usize = 40;

fn wave(count: usize, phase: f64, size: f64) -> Vec<f32> {
    (0..count).map(|i| (size * (phase + 1.7 * (i * i) as f64).sin()) as f32).collect()
}

fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    let difference: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
    let error = (difference / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
    assert!(error <= 1e-5, "error {error}");
}

fn build(device: Device) -> Result<Layer> {
    let (matrix, conv) = (wave((CHANNELS + 8) * HIDDEN, 0.1, 0.2), wave(CHANNELS * 4, 1.0, 0.7));
    let dense = |at: usize, rows: usize| {
        Tensor::new(&matrix[at * HIDDEN..][..rows * HIDDEN], &[rows, HIDDEN]).map(Projection::Dense)
    };
    let codes: Vec<u32> = (1..=HIDDEN as u32 * 4).map(|i| i.wrapping_mul(0x9e37_79b9)).collect();
    let (scales, biases, norm) = ([0.04f32; HIDDEN], [-0.3f32; HIDDEN], wave(SIZE, 0.5, 1.0));
    let weights = LayerWeights {
        in_proj_qkv: dense(0, CHANNELS)?,
        in_proj_z: dense(CHANNELS + 8 - SIZE, SIZE)?,
        in_proj_a: dense(3, 1)?,
        in_proj_b: dense(5, 1)?,
        out_proj: Projection::Affine {
            weight: Tensor::new(&codes, &[HIDDEN, 4])?,
            scales: Tensor::new(&scales, &[HIDDEN, 1])?,
            biases: Tensor::new(&biases, &[HIDDEN, 1])?,
            bits: 4,
            group_size: 32,
        },
        conv_weight: Tensor::new(&conv, &[CHANNELS, 4])?,
        a_log: Tensor::new(&[-2f32], &[1])?,
        dt_bias: Tensor::new(&[0.5f32], &[1])?,
        norm_weight: Tensor::new(&norm, &[SIZE])?,
    };
    let mut config = LayerConfig::new(HIDDEN, 1, 1, SIZE, SIZE, 4);
    config.device = device;
    Layer::new(&config, &weights)
}

/// False, with the reason printed, if the library cannot use a GPU.
fn has_gpu() -> bool {
    match build(Device::Cuda(0)) {
        Err(error) if error.kind == ErrorKind::Device => {
            eprintln!("skipped: {error}");
            false
        }
        _ => true,
    }
}

#[test]
fn a_layer_prefills_decodes_and_rolls_back() -> Result<()> {
    if !has_gpu() {
        return Ok(());
    }
    let (x, mut expected) = (wave(TOKENS * HIDDEN, 2.0, 1.0), vec![0.0; TOKENS * HIDDEN]);
    let (host, shape) = (build(Device::Cpu)?, [1, TOKENS, HIDDEN]);
    host.forward(
        &mut Context::default().with_backend("reference")?,
        &mut host.make_state(1)?,
        &Tensor::new(&x, &shape)?,
        &mut TensorMut::new(&mut expected, &shape)?,
    )?;

    let (stream, layer) = (driver::open(), build(Device::Cuda(0))?);
    let forward = |context: &mut Context, state: &mut State, x: &[f32]| -> Result<Vec<f32>> {
        let shape = [1, x.len() / HIDDEN, HIDDEN];
        let (x, mut y) = (Buffer::new(x, &shape), Buffer::zeros(&shape));
        layer.forward(context, state, &x.view(), &mut y.view_mut())?;
        Ok(y.read())
    };
    // SAFETY: each workspace outlives its context, and there is one stream.
    let lend = |workspace: &Buffer<u32>, bytes| unsafe {
        Context::cuda(stream, workspace.address().cast(), bytes, ptr::null_mut())
    };
    let (mut state, last) = (layer.make_state(1)?, (TOKENS - 1) * HIDDEN);
    let small = Buffer::zeros(&[1]);
    let mut context = lend(&small, 4);
    let refusal = forward(&mut context, &mut state, &x[..last]).unwrap_err();
    assert_eq!((refusal.kind, state.offset()?), (ErrorKind::Workspace, 0));

    let workspace = Buffer::zeros(&[context.workspace_needed() / 4 + 1]);
    context = lend(&workspace, context.workspace_needed());
    let mut y = forward(&mut context, &mut state, &x[..last])?;
    let snapshot = state.snapshot(&context)?;
    forward(&mut context, &mut state, &x[..2 * HIDDEN])?;
    state.restore(&context, &snapshot)?;
    y.extend(forward(&mut context, &mut state, &x[last..])?);
    assert_close(&y, &expected);
    assert_eq!(state.offset()?, TOKENS);
    Ok(())
}

#[test]
fn the_mixer_steps_a_pool_and_flags_a_bad_slot() -> Result<()> {
    if !has_gpu() {
        return Ok(());
    }
    let (qkv, z, conv) =
        (wave(CHANNELS, 0.3, 1.0), wave(SIZE, 0.6, 1.0), wave(CHANNELS * 4, 1.0, 0.7));
    let (states, histories) = (wave(2 * SIZE * SIZE, 0.2, 0.3), wave(2 * CHANNELS * 3, 0.9, 1.0));
    let (state_shape, history_shape) = ([2, 1, SIZE, SIZE], [2, CHANNELS, 3]);
    let (row, head, gate) = ([1, 1, CHANNELS], [1, 1, 1, SIZE], [1, 1, 1]);

    let (mut expected, mut advanced, mut shifted) =
        ([0f32; SIZE], states.clone(), histories.clone());
    let mut pools = Pools::new(
        TensorMut::new(&mut advanced, &state_shape)?,
        TensorMut::new(&mut shifted, &history_shape)?,
    );
    pools.read_slots = Some(Tensor::new(&[1i32], &[1])?);
    let tokens = Tokens::new(
        Tensor::new(&qkv, &row)?,
        Tensor::new(&z, &head)?,
        Tensor::new(&[-0.1f32], &gate)?,
        Tensor::new(&[0.6f32], &gate)?,
    );
    Mixer::new(Tensor::new(&conv, &[CHANNELS, 4])?, 1).run(
        &mut Context::default().with_backend("reference")?,
        &tokens,
        &mut TensorMut::new(&mut expected, &head)?,
        Some(&mut pools),
    )?;

    let stream = driver::open();
    let (workspace, flag) = (Buffer::<u32>::zeros(&[1 << 18]), Buffer::<i32>::zeros(&[1]));
    // SAFETY: both outlive the context.
    let mut context =
        unsafe { Context::cuda(stream, workspace.address().cast(), 1 << 20, flag.address()) };
    let (qkv, z) = (Buffer::new(&qkv, &row), Buffer::new(&z, &head));
    let (g, beta) = (Buffer::new(&[-0.1f32], &gate), Buffer::new(&[0.6f32], &gate));
    let (conv, mut y) = (Buffer::new(&conv, &[CHANNELS, 4]), Buffer::<f32>::zeros(&head));
    let mut states = Buffer::new(&states, &state_shape);
    let mut histories = Buffer::new(&histories, &history_shape);
    // The first slot is past the pool, so that call must change no state.
    for slot in [2i32, 1] {
        let slots = Buffer::new(&[slot], &[1]);
        let mut pools = Pools::new(states.view_mut(), histories.view_mut());
        pools.read_slots = Some(slots.view());
        let tokens = Tokens::new(qkv.view(), z.view(), g.view(), beta.view());
        Mixer::new(conv.view(), 1).run(
            &mut context,
            &tokens,
            &mut y.view_mut(),
            Some(&mut pools),
        )?;
    }
    assert_ne!(flag.read(), [0]);
    assert_close(&y.read(), &expected);
    assert_close(&states.read(), &advanced);
    assert_eq!(histories.read(), shifted);
    Ok(())
}
