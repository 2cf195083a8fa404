//! Projections as they are, and a cache with an offset, give the bits of the views they stand for.

use candle_core::Var;
use candle_rope::{Destination, HeadLayout, HeadNorm, Operand};

use super::*;

const LAYOUTS: [HeadLayout; 2] = [HeadLayout::HeadsFirst, HeadLayout::TokensFirst];
const CAPACITY: usize = 9;

/// What `with_heads` stands for, made on the CPU.
fn split(flat: &Tensor, heads: usize, layout: HeadLayout) -> Result<Tensor> {
    let (width, outer) = flat.dims().split_last().unwrap();
    let split = flat
        .to_device(CPU)?
        .reshape([outer, &[heads, width / heads]].concat())?;
    match (layout, outer.len()) {
        (HeadLayout::HeadsFirst, 1) => split.unsqueeze(0)?.transpose(1, 2),
        (HeadLayout::HeadsFirst, _) => split.transpose(1, 2),
        _ => Ok(split),
    }?
    .to_device(flat.device())
}

#[test]
fn a_step_on_a_packed_projection_matches_the_step_on_views() -> Result<()> {
    let forms = [&[1, 1][..], &[1], &[3, 1], &[2, 5], &[4], &[1, 0]];
    for (device, layout) in DEVICES.iter().flat_map(|d| LAYOUTS.map(|l| (d, l))) {
        let norm = HeadNorm::rms(&noise(&[HEAD_DIM], 4, device)?, 1e-6)?;
        for (parameters, outer) in [YARN, FIXED[4]]
            .into_iter()
            .flat_map(|p| forms.map(|f| (p, f)))
        {
            let tokens = outer[outer.len() - 1];
            if tokens == 0 && !device.is_cpu() {
                continue;
            }
            let rotation = embedding(parameters, device)?
                .with_layout(layout)
                .at(7..7 + tokens)?;
            // 4 heads of q, 2 of k, and 2 of v that are half as wide.
            let qkv = noise(&[outer, &[7 * HEAD_DIM]].concat(), 1, device)?;
            let part = |from, len| qkv.narrow(outer.len(), from * HEAD_DIM, len * HEAD_DIM);
            let (q, k, v) = (part(0, 4)?, part(4, 2)?, part(6, 1)?);
            let views = [
                split(&q, 4, layout)?,
                split(&k, 2, layout)?,
                split(&v, 2, layout)?,
            ];
            let along = match layout {
                HeadLayout::HeadsFirst => 2,
                _ => outer.len() - 1,
            };
            let cache = |like: &Tensor| {
                let mut dims = like.dims().to_vec();
                dims[along] = CAPACITY;
                noise(&dims, 2, device)
            };
            for offset in [0, 2, CAPACITY - tokens] {
                let wanted = [cache(&views[1])?, cache(&views[2])?];
                let rows = [0, 1].map(|i| wanted[i].narrow(along, offset, tokens).unwrap());
                let [wanted_q, _, _] = rotation.run([
                    Operand::rotated(&views[0]),
                    Operand::rotated(&views[1])
                        .with_norm(&norm)
                        .to(Destination::view(&rows[0])),
                    Operand::copied(&views[2]).to(Destination::view(&rows[1])),
                ])?;

                let (keys, values) = (cache(&views[1])?, cache(&views[2])?);
                let [got_q, got_keys, _] = rotation.run([
                    Operand::rotated(&q).with_heads(4),
                    Operand::rotated(&k)
                        .with_heads(2)
                        .with_norm(&norm)
                        .to(Destination::at(&keys, offset)),
                    Operand::copied(&v)
                        .with_heads(2)
                        .to(Destination::at(&values, offset)),
                ])?;
                assert!(got_q.is_contiguous() && got_keys.id() == keys.id());
                assert_eq!(distance(&got_q, &wanted_q), 0.0);
                assert_eq!(
                    distance(&keys, &wanted[0]) + distance(&values, &wanted[1]),
                    0.0
                );
            }

            let wanted = rotation.apply(&views[0], &views[1])?;
            let elsewhere = noise(wanted.1.dims(), 3, device)?;
            rotation.run([
                Operand::rotated(&q).with_heads(4).to(Destination::view(&q)),
                Operand::rotated(&k)
                    .with_heads(2)
                    .to(Destination::view(&elsewhere)),
            ])?;
            assert_eq!(distance(&split(&q, 4, layout)?, &wanted.0), 0.0);
            assert_eq!(distance(&elsewhere, &wanted.1), 0.0);
        }
    }
    Ok(())
}

#[test]
fn gradients_come_back_flat() -> Result<()> {
    for (layout, dims) in LAYOUTS
        .into_iter()
        .flat_map(|l| [(l, &[2, 3, 32][..]), (l, &[3, 32])])
    {
        let rotation = embedding(YARN, CPU)?.with_layout(layout).at(4..7)?;
        let norm = HeadNorm::rms(&noise(&[HEAD_DIM], 2, CPU)?, 1e-6)?;
        let x = Var::from_tensor(&noise(dims, 1, CPU)?)?;
        let gradient = |operand: Operand| -> Result<Tensor> {
            let [y] = rotation.run([operand.with_norm(&norm)])?;
            let loss = (noise(y.dims(), 3, CPU)? * y)?.sum_all()?;
            Ok(loss.backward()?.get(&x).unwrap().clone())
        };
        let wanted = gradient(Operand::rotated(&split(&x, 2, layout)?))?;
        assert_eq!(
            distance(&gradient(Operand::rotated(&x).with_heads(2))?, &wanted),
            0.0
        );
    }
    Ok(())
}

#[test]
fn wrong_heads_caches_and_offsets_are_refused_unwritten() -> Result<()> {
    let rotation = embedding(DEFAULT, CPU)?.at(0..3)?;
    let k = noise(&[1, 3, 2 * HEAD_DIM], 1, CPU)?;
    let keys = Tensor::zeros((1, 2, CAPACITY, HEAD_DIM), DType::F32, CPU)?;
    let store = |heads, to| rotation.run([Operand::rotated(&k).with_heads(heads).to(to)]);
    let at = |offset| Destination::at(&keys, offset);

    assert_refused(rotation.apply_one(&k), &["[1, 3, 32]", "with_heads"]);
    assert_refused(store(0, at(0)), &["got 0 heads"]);
    assert_refused(store(3, at(0)), &["got 3 heads", "[1, 3, 32]"]);
    assert_refused(store(4, at(0)), &["4 heads of head_dim = 16", "[1, 3, 32]"]);
    assert_refused(store(2, at(7)), &["9 tokens", "got 3 from offset 7"]);
    assert_refused(store(2, at(usize::MAX)), &["9 tokens"]);
    assert_refused(store(2, Destination::view(&keys)), &["[1, 2, 9, 16]"]);
    assert_refused(
        store(2, Destination::at(&k, 0)),
        &["heads = 2", "[1, 3, 32]"],
    );
    let (swapped, one_row) = (keys.transpose(1, 2)?, keys.narrow(2, 0, 1)?);
    assert_refused(store(2, Destination::at(&swapped, 0)), &["[1, 9, 2, 16]"]);
    let repeated = one_row.broadcast_as(keys.shape())?;
    assert_refused(store(2, Destination::at(&repeated, 0)), &["itself"]);
    let split = Operand::rotated(&keys).with_heads(2);
    assert_refused(
        rotation.run([split]),
        &["heads * head_dim", "[1, 2, 9, 16]"],
    );

    let both = |offsets: [usize; 2]| {
        rotation.run(offsets.map(|offset| Operand::rotated(&k).with_heads(2).to(at(offset))))
    };
    assert_refused(both([0, 2]), &["overlap"]);
    let old = keys.narrow(2, 0, 3)?;
    assert_refused(
        rotation.run([Operand::rotated(&old).to(at(1))]),
        &["overlap"],
    );
    assert!(values(&keys).iter().all(|&value| value == 0.0));
    both([0, 3]).map(drop)
}
