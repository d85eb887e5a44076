use deltakern::*;

// One head with K = V = 2, so C = 6, and a convolution of width 2.
fn wave(count: usize, phase: f64) -> Vec<f64> {
    (0..count).map(|i| (phase + 1.7 * (i * i) as f64).sin()).collect()
}

fn assert_close(actual: &[f64], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    assert!(expected.iter().any(|value| value.abs() > 1e-3));
    let close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12);
    assert!(close, "{actual:?} is not {expected:?}");
}

#[test]
fn views_stay_within_their_slice() {
    let data = [0f32; 6];
    let kind = |view: Result<Tensor>| view.unwrap_err().kind;
    assert!(Tensor::new(&data, &[2, 3]).is_ok());
    assert!(Tensor::new(&data[..0], &[2, 0]).is_ok());
    assert!(Tensor::strided(&data, &[2, 2], &[4, 1]).is_ok());
    for shape in [&[7][..], &[5], &[usize::MAX, 2], &[6, 1, 1, 1, 1, 1, 1]] {
        assert_eq!(kind(Tensor::new(&data, shape)), ErrorKind::Shape);
    }
    for strides in [&[5, 1][..], &[1], &[usize::MAX, 1]] {
        assert_eq!(kind(Tensor::strided(&data, &[2, 2], strides)), ErrorKind::Shape);
    }
    assert_eq!(kind(Tensor::new(&data[..0], &[])), ErrorKind::Shape);
}

/// Runs the first `count` tokens of one text.
fn mix(mixer: &Mixer, count: usize, pools: &mut Pools) -> Result<()> {
    let (fused, mut y) = (wave(5 * 10, 0.3), vec![0f64; count * 2]);
    let tokens = Tokens::new(
        Tensor::strided(&fused, &[1, count, 6], &[50, 10, 1])?,
        Tensor::strided(&fused[6..], &[1, count, 1, 2], &[50, 10, 2, 1])?,
        Tensor::strided(&[-0.1f64], &[1, count, 1], &[0, 0, 0])?,
        Tensor::strided(&fused[9..], &[1, count, 1], &[50, 10, 1])?,
    );
    let mut y = TensorMut::new(&mut y, &[1, count, 1, 2])?;
    mixer.run(&mut Context::default(), &tokens, &mut y, Some(pools))
}

/// A slot's state, then its history.
fn split(slot: &mut [f64; 10]) -> Result<(TensorMut<'_>, TensorMut<'_>)> {
    let (state, history) = slot.split_at_mut(4);
    Ok((TensorMut::new(state, &[1, 1, 2, 2])?, TensorMut::new(history, &[1, 6, 1])?))
}

fn pools(slot: &mut [f64; 10]) -> Result<Pools<'_>> {
    split(slot).map(|(state, history)| Pools::new(state, history))
}

#[test]
fn a_commit_and_a_checkpoint_hold_the_states_of_a_prefix() -> Result<()> {
    let weight = wave(12, 1.0);
    let mixer = Mixer::new(Tensor::new(&weight, &[6, 2])?, 1);
    let [mut expected, mut committed, mut whole, mut saved] = [[0.0; 10]; 4];
    mix(&mixer, 2, &mut pools(&mut expected)?)?;

    let width = Mixer::journal_width(1, 1, 2, 2, false)?;
    let mut journal = vec![0f64; 4 * width];
    let mut drafts = pools(&mut committed)?;
    drafts.journal = Some(TensorMut::new(&mut journal, &[1, 1, 4, width])?);
    mix(&mixer, 3, &mut drafts)?;
    drafts.rejected = Some(Tensor::new(&[1i32], &[1])?);
    mixer.commit(&mut Context::default(), &mut drafts, false)?;
    assert_close(&committed, &expected);

    let mut prefill = pools(&mut whole)?;
    let mut checkpoints =
        Checkpoints::new(Tensor::new(&[2i32], &[1, 1])?, Tensor::new(&[0i32], &[1, 1])?);
    checkpoints.pools = Some(split(&mut saved)?);
    prefill.checkpoints = Some(checkpoints);
    mix(&mixer, 5, &mut prefill)?;
    assert_close(&saved, &expected);
    Ok(())
}

#[test]
fn a_slot_past_the_pool_is_refused_and_changes_nothing() -> Result<()> {
    let weight = wave(12, 1.0);
    let mixer = Mixer::new(Tensor::new(&weight, &[6, 2])?, 1);
    let mut slot = [0.5; 10];
    let mut bad = pools(&mut slot)?;
    bad.write_slots = Some(Tensor::new(&[1i32], &[1])?);
    let error = mix(&mixer, 2, &mut bad).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Value);
    assert!(error.to_string().contains("slot"), "{error}");
    assert_eq!(slot, [0.5; 10]);
    Ok(())
}

#[test]
fn a_layer_is_its_projections_around_the_mixer_and_resumes_from_a_snapshot() -> Result<()> {
    // With H = 3, `w` holds the rows of qkv, z, a and b.
    let (w, out, conv, x) = (wave(30, 0.1), wave(6, 0.2), wave(12, 1.0), wave(12, 2.0));
    let rows = |at: usize, count| Tensor::new(&w[3 * at..][..3 * count], &[count, 3]);
    let weights = LayerWeights {
        in_proj_qkv: Projection::Dense(rows(0, 6)?),
        in_proj_z: Projection::Dense(rows(6, 2)?),
        in_proj_a: Projection::Dense(rows(8, 1)?),
        in_proj_b: Projection::Dense(rows(9, 1)?),
        out_proj: Projection::Dense(Tensor::new(&out, &[3, 2])?),
        conv_weight: Tensor::new(&conv, &[6, 2])?,
        a_log: Tensor::new(&[-1f64], &[1])?,
        dt_bias: Tensor::new(&[0.5f64], &[1])?,
        norm_weight: Tensor::new(&[0.7f64, 1.2], &[2])?,
    };
    let config = LayerConfig::new(3, 1, 1, 2, 2, 2);
    let context = &mut Context::default();

    let multiply = |x: &[f64], w: &[f64], size| -> Vec<f64> {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        x.chunks(size).flat_map(|x| w.chunks(size).map(move |row| dot(x, row))).collect()
    };
    let (fused, mut mixed) = (multiply(&x, &w, 3), [0f64; 8]);
    let columns = |at: usize, count| Tensor::strided(&fused[at..], &[1, 4, count], &[40, 10, 1]);
    let z = Tensor::strided(&fused[6..], &[1, 4, 1, 2], &[40, 10, 2, 1])?;
    let tokens = Tokens::new(columns(0, 6)?, z, columns(8, 1)?, columns(9, 1)?);
    let mut mixer = Mixer::new(weights.conv_weight, 1);
    (mixer.a_log, mixer.dt_bias) = (Some(weights.a_log), Some(weights.dt_bias));
    (mixer.decay_form, mixer.gate_form) = (DecayForm::Softplus, GateForm::Sigmoid);
    mixer.norm_weight = Some(weights.norm_weight);
    mixer.run(context, &tokens, &mut TensorMut::new(&mut mixed, &[1, 4, 1, 2])?, None)?;
    let expected = multiply(&mixed, &out, 2);

    let layer = Layer::new(&config, &weights)?;
    let forward = |state: &mut State, x: &[f64]| -> Result<Vec<f64>> {
        let (shape, mut y) = ([1, x.len() / 3, 3], vec![0.0; x.len()]);
        let (x, mut view) = (Tensor::new(x, &shape)?, TensorMut::new(&mut y, &shape)?);
        layer.forward(&mut Context::default(), state, &x, &mut view)?;
        Ok(y)
    };
    let mut state = layer.make_state(1)?;
    assert_close(&forward(&mut state, &x[..9])?, &expected[..9]);
    let snapshot = state.snapshot(context)?;
    forward(&mut state, &x[..6])?;
    state.restore(context, &snapshot)?;
    assert_close(&forward(&mut state, &x[9..])?, &expected[9..]);
    assert_eq!(state.offset()?, 4);
    state.reset(context)?;
    assert_close(&forward(&mut state, &x)?, &expected);
    Ok(())
}

#[test]
fn a_missing_checkpoint_is_named() {
    let error = Layer::load("no-such-model", 0, Device::Cpu).unwrap_err();
    assert!(error.message.contains("no-such-model"), "{error}");
}
