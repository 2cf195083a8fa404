//! `Rotation::run` against the same steps written with candle-nn, and into every kind of cache.

use candle_nn::kv_cache::{ConcatKvCache, KvCache, RotatingKvCache, ScatteredCacheBuilder};
use candle_nn::ops::rms_norm;
use candle_rope::{Destination, HeadLayout, HeadNorm, Operand};

use super::*;

/// Token-major memory seen as `[batch, heads, tokens, dim]`, as a projection leaves it.
fn projected(heads: usize, tokens: usize, dim: usize, device: &Device) -> Result<Tensor> {
    noise(&[2, tokens, heads, dim], heads + dim, device)?.transpose(1, 2)
}

#[test]
fn one_call_does_what_norm_rotate_and_append_do() -> Result<()> {
    let steps = |device| -> Result<_> {
        let qkv = [(4, HEAD_DIM), (2, HEAD_DIM), (2, 24)];
        let qkv = qkv.map(|(heads, dim)| projected(heads, 3, dim, device).unwrap());
        Ok((qkv, noise(&[HEAD_DIM], 7, device)?))
    };
    for (device, parameters) in DEVICES.iter().flat_map(|d| FIXED.map(|p| (d, p))) {
        let ([q, k, v], weight) = steps(CPU)?;
        let (wanted_q, wanted_k) = embedding(parameters, CPU)?.apply(
            &rms_norm(&q.contiguous()?, &weight, 1e-6)?,
            &rms_norm(&k.contiguous()?, &(weight + 1.0)?, 1e-2)?,
            5,
        )?;
        let wanted_v = v;

        let ([q, k, v], weight) = steps(device)?;
        let q_norm = HeadNorm::rms(&weight, 1e-6)?;
        let k_norm = HeadNorm::rms(&weight, 1e-2)?.with_unit_offset();
        let keys = noise(&[2, 2, 9, HEAD_DIM], 1, device)?.narrow(2, 5, 3)?;
        let values = noise(&[2, 2, 9, 24], 2, device)?.narrow(2, 5, 3)?;
        let [q, stored_k, stored_v] = embedding(parameters, device)?.at(5..8)?.run([
            Operand::rotated(&q).with_norm(&q_norm),
            (Operand::rotated(&k).with_norm(&k_norm)).to(Destination::view(&keys)),
            Operand::copied(&v).to(Destination::view(&values)),
        ])?;
        assert!(q.is_contiguous() && distance(&q, &wanted_q) < 2e-6);
        assert!(distance(&keys, &wanted_k) < 2e-6, "{parameters}");
        assert_eq!(distance(&values, &wanted_v), 0.0);
        assert_eq!([stored_k.id(), stored_v.id()], [keys.id(), values.id()]);
    }
    Ok(())
}

#[test]
fn a_norm_across_heads_is_candle_nn_s_on_the_projection() -> Result<()> {
    for (device, tokens) in DEVICES.iter().flat_map(|d| [(d, 1), (d, 5)]) {
        let inputs = |device| -> Result<_> {
            Ok((
                noise(&[1, tokens, 3 * HEAD_DIM], 1, device)?,
                noise(&[3 * HEAD_DIM], 2, device)?,
            ))
        };
        let (q, weight) = inputs(CPU)?;
        let normed = rms_norm(&q, &weight, 1e-6)?;
        let [wanted] = (embedding(YARN, CPU)?.at(4..4 + tokens)?)
            .run([Operand::rotated(&normed).with_heads(3)])?;

        let ((q, weight), rotation) =
            (inputs(device)?, embedding(YARN, device)?.at(4..4 + tokens)?);
        let run = |norm| rotation.run([Operand::rotated(&q).with_heads(3).with_norm(&norm)]);
        let of_all = HeadNorm::rms(&weight, 1e-6)?;
        assert_refused(run(of_all.clone()), &["add `HeadNorm::across_heads`"]);
        assert!(distance(&run(of_all.across_heads())?[0], &wanted) < 2e-6);

        let of_one = HeadNorm::rms(&weight.narrow(0, 0, HEAD_DIM)?, 1e-6)?;
        assert_refused(
            run(of_one.clone().across_heads()),
            &["[48]", "got [16]", "leave out"],
        );
        run(of_one)?;
    }
    Ok(())
}

#[test]
fn new_tensors_go_into_each_of_candle_nn_s_caches() -> Result<()> {
    type Append = Box<dyn FnMut(&Tensor, &Tensor) -> Result<(Tensor, Tensor)>>;
    let (mut plain, mut concat) = (KvCache::new(2, 4), ConcatKvCache::new(2));
    let mut rotating = RotatingKvCache::new(2, 5);
    let mut builder = ScatteredCacheBuilder::new(2, 5, DType::F32, CPU)?;
    let mut scattered = builder.make_cache(2, HEAD_DIM)?;
    let scatter = move |k: &Tensor, v: &Tensor| {
        scattered.append(k, v, &builder.indices_and_mask(k.dim(2)?, &[true; 2])?)
    };
    // With the tokens that each holds in the end: the last two have wrapped around.
    let caches: [(Append, &[u32]); 4] = [
        (
            Box::new(move |k, v| plain.append(k, v)),
            &[0, 1, 2, 3, 4, 5, 6],
        ),
        (
            Box::new(move |k, v| concat.append(k, v)),
            &[0, 1, 2, 3, 4, 5, 6],
        ),
        (
            Box::new(move |k, v| rotating.append(k, v)),
            &[5, 6, 2, 3, 4],
        ),
        (Box::new(scatter), &[5, 6, 2, 3, 4]),
    ];
    let rope = embedding(DEFAULT, CPU)?;
    let (k, v) = (
        projected(2, 7, HEAD_DIM, CPU)?,
        (projected(2, 7, HEAD_DIM, CPU)? + 1.0)?,
    );
    for (mut append, held) in caches {
        let mut stored = None;
        for (offset, tokens) in [(0, 3), (3, 1), (4, 3)] {
            let (k, v) = (k.narrow(2, offset, tokens)?, v.narrow(2, offset, tokens)?);
            let rotation = rope.at(offset..offset + tokens)?;
            let [k, v] = rotation.run([Operand::rotated(&k), Operand::copied(&v)])?;
            stored = Some(append(&k, &v)?);
        }
        let ((keys, values), held) = (stored.unwrap(), Tensor::new(held, CPU)?);
        let rotated = rope.at(0..7)?.apply_one(&k)?;
        assert_eq!(distance(&keys, &rotated.index_select(&held, 2)?), 0.0);
        assert_eq!(
            distance(&values, &v.contiguous()?.index_select(&held, 2)?),
            0.0
        );
    }
    Ok(())
}

#[test]
fn keys_and_values_share_one_paged_buffer_in_the_layouts_of_vllm() -> Result<()> {
    let (blocks, size, heads, x) = (3, 4, 2, 4);
    for device in &*DEVICES {
        let rope = embedding(DEFAULT, device)?.with_layout(HeadLayout::TokensFirst);
        let rotation = rope.at(&Tensor::new(&[7i32, 8, 0, 300], device)?)?;
        let qkv = noise(&[4, 8, HEAD_DIM], 1, device)?;
        let [q, k, v] = [(0, 4), (4, 2), (6, 2)].map(|(at, n)| qkv.narrow(1, at, n).unwrap());
        let both = noise(&[2, blocks, heads, HEAD_DIM * size], 2, device)?;
        let mut wanted = values(&both);
        let keys = both
            .get(0)?
            .reshape((blocks, heads, HEAD_DIM / x, size, x))?;
        let stored_values = both.get(1)?.reshape((blocks, heads, HEAD_DIM, size))?;
        let slots = [11i64, 0, -1, 5];
        let slot_tensor = Tensor::new(&slots, device)?;

        let (rotated, copied) = (values(&rotation.apply_one(&k)?), values(&v));
        for (token, slot) in slots.into_iter().enumerate().filter(|(_, slot)| *slot >= 0) {
            let (block, place) = (slot as usize / size, slot as usize % size);
            for (head, c) in (0..heads).flat_map(|h| (0..HEAD_DIM).map(move |c| (h, c))) {
                let from = (token * heads + head) * HEAD_DIM + c;
                let page = (block * heads + head) * HEAD_DIM * size;
                wanted[page + (c / x * size + place) * x + c % x] = rotated[from];
                wanted[both.elem_count() / 2 + page + c * size + place] = copied[from];
            }
        }
        let keys = keys.permute((0, 3, 1, 2, 4))?;
        let stored_values = stored_values.permute((0, 3, 1, 2))?;
        rotation.run([
            Operand::rotated(&q).to(Destination::view(&q)),
            Operand::rotated(&k).to(Destination::paged(&keys, &slot_tensor)),
            Operand::copied(&v).to(Destination::paged(&stored_values, &slot_tensor)),
        ])?;
        assert!(values(&both) == wanted);
    }
    Ok(())
}

#[test]
fn bad_slots_are_refused_before_anything_is_written() -> Result<()> {
    let rotation = embedding(DEFAULT, CPU)?.at(1..4)?;
    let (q, k) = (
        projected(4, 3, HEAD_DIM, CPU)?,
        projected(2, 3, HEAD_DIM, CPU)?,
    );
    let cache = noise(&[2, 4, 2, HEAD_DIM], 3, CPU)?;
    let before = [values(&q), values(&cache)];
    let run = |cache: &Tensor, slots: &Tensor| {
        rotation.run([
            Operand::rotated(&q).to(Destination::view(&q)),
            Operand::rotated(&k).to(Destination::paged(cache, slots)),
        ])
    };
    let slots = |slots: &[i64]| Tensor::new(slots, CPU).unwrap();
    let good = slots(&[0, 1, 2, 3, 4, 5]);
    for (slots, mentions) in [
        (slots(&[0, 1, 2, 3, 4, 8]), ["below 8", "got 8"]),
        (slots(&[0, 1, 2, 3, 4, i64::MAX]), ["below 8", "807"]),
        (
            Tensor::new(&[0, 1, 2, 3, 4, u32::MAX], CPU)?,
            ["below 8", "4294967295"],
        ),
        (slots(&[3, -1, 0, -1, 7, 3]), ["slot of its own", "got 3"]),
        (slots(&[1]).broadcast_as(6)?, ["slot of its own", "got 1"]),
        (slots(&[0, 1, 2]), ["[6] or [2, 3]", "got [3]"]),
        (good.reshape((3, 2))?, ["[6] or [2, 3]", "got [3, 2]"]),
        (good.to_dtype(DType::F32)?, ["u32, i32 or i64", "F32"]),
    ] {
        assert_refused(run(&cache, &slots), &mentions);
    }
    for (cache, mentions) in [
        (
            cache.transpose(1, 2)?,
            ["[blocks, block_size, 2, 16]", "[2, 2, 4, 16]"],
        ),
        (
            cache.reshape((2, 4, 2, 4, 4))?.narrow(4, 0, 2)?,
            ["16 / x, x]", "4, 2]"],
        ),
        (
            cache.narrow(0, 0, 1)?.broadcast_as(cache.shape())?,
            ["overlap", "itself"],
        ),
        (cache.narrow(1, 0, 0)?, ["below 0", "got 0"]),
        (cache.to_dtype(DType::I64)?, ["must be f32", "I64"]),
    ] {
        assert_refused(run(&cache, &good), &mentions);
    }
    let twice = Operand::rotated(&k).to(Destination::paged(&cache, &good));
    assert_refused(
        rotation.run([twice, twice]),
        &["overlap the destination of operand 1"],
    );
    assert!([values(&q), values(&cache)] == before);
    Ok(())
}

#[test]
fn bad_norms_and_operands_are_refused() -> Result<()> {
    let rotation = embedding(DEFAULT, CPU)?.at(1..4)?;
    let (q, weight) = (
        noise(&[1, 2, 3, HEAD_DIM], 1, CPU)?,
        noise(&[HEAD_DIM], 2, CPU)?,
    );
    assert_refused(HeadNorm::rms(&q, 1e-6), &["[head_dim]", "[1, 2, 3, 16]"]);
    assert_refused(HeadNorm::rms(&weight.to_dtype(DType::U32)?, 1e-6), &["U32"]);
    for eps in [-1.0, f64::NAN, f64::INFINITY] {
        assert_refused(HeadNorm::rms(&weight, eps), &["eps", &eps.to_string()]);
    }
    for (weight, mentions) in [
        (noise(&[2 * HEAD_DIM], 2, CPU)?, ["[16]", "got [32]"]),
        (weight.to_dtype(DType::BF16)?, ["must be f32", "BF16"]),
        (
            q.flatten_all()?.narrow(0, 3, HEAD_DIM)?,
            ["overlap", "norm weight"],
        ),
        (
            candle_core::Var::from_tensor(&weight)?.into_inner(),
            ["norm weight", "Var"],
        ),
    ] {
        let norm = HeadNorm::rms(&weight, 1e-6)?;
        let in_place = Operand::rotated(&q)
            .with_norm(&norm)
            .to(Destination::view(&q));
        assert_refused(rotation.run([in_place]), &mentions);
    }
    assert_refused(
        rotation.run([Operand::rotated(&q), Operand::copied(&q.narrow(2, 0, 2)?)]),
        &["operand 1", "token count"],
    );
    assert_eq!(distance(&q, &noise(q.dims(), 1, CPU)?), 0.0);
    Ok(())
}

#[test]
fn empty_operands_leave_the_others_alone() -> Result<()> {
    for device in &*DEVICES {
        let rotation = embedding(DEFAULT, device)?.at(1..4)?;
        let q = noise(&[1, 2, 3, HEAD_DIM], 1, device)?;
        let (no_heads, no_channels) = (q.narrow(1, 0, 0)?, q.narrow(3, 0, 0)?);
        let [k, got, v] = rotation.run([
            Operand::rotated(&no_heads),
            Operand::rotated(&q),
            Operand::copied(&no_channels),
        ])?;
        assert_eq!([k.dims(), v.dims()], [no_heads.dims(), no_channels.dims()]);
        assert_eq!(distance(&got, &rotation.apply_one(&q)?), 0.0);
    }
    Ok(())
}
