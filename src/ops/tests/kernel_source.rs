//! Holds what the kernels' source declares to what Rust sends.

use std::mem::offset_of;

use crate::ops::launch::{Launch, RowsLaunch};
use crate::ops::plan::{self, Operand, Plan, Strides};
use crate::ops::rows::{self, IdKind, RowsPlan};

const HEADER: &str = include_str!("../../../kernels/rope.h");
const METAL: &str = include_str!("../../../kernels/rope.metal");

fn between<'a>(text: &'a str, open: &str, close: &str) -> &'a str {
    let (_, rest) = text
        .split_once(open)
        .unwrap_or_else(|| panic!("no `{open}`"));
    rest.split_once(close).unwrap().0
}

/// The size of a type in the header, and the offset of each of its fields. C would add padding
/// only before a misaligned field or at a ragged end, and this asserts that there is neither.
fn c_layout(name: &str) -> (usize, Vec<(&'static str, usize)>) {
    match name {
        "u64" | "i64" | "f64" => return (8, Vec::new()),
        "u32" | "float" => return (4, Vec::new()),
        _ => {}
    }
    let (mut size, mut fields) = (0, Vec::new());
    let body = between(HEADER, &format!("struct {name} {{"), "};");
    for (kind, names) in body
        .split(';')
        .filter_map(|line| line.trim().split_once(' '))
    {
        let (element, _) = c_layout(kind);
        for declared in names.split(", ") {
            let (field, count) = declared.split_once('[').unwrap_or((declared, "1]"));
            assert!(
                usize::is_multiple_of(size, element.min(8)),
                "{name}.{field} is misaligned"
            );
            fields.push((field, size));
            size += element * count.trim_end_matches(']').parse::<usize>().unwrap();
        }
    }
    assert!(size.is_multiple_of(8), "{name} has padding");
    (size, fields)
}

macro_rules! assert_same_layout {
    ($type:ident: $($field:ident)*) => {
        let rust = vec![$((stringify!($field), offset_of!($type, $field))),*];
        assert_eq!(c_layout(stringify!($type)), (size_of::<$type>(), rust));
    };
}

#[test]
fn structs_have_one_layout_in_rust_cuda_and_metal() {
    assert_same_layout!(Strides: offset batch head token channel);
    assert_same_layout!(Operand: heads copies src dst);
    assert_same_layout!(Plan: operands batch tokens head_dim start pairs block_pairs cos_offset
        sin_offset table_batch_stride table_token_stride scale_f64 scale_f32);
    assert_same_layout!(Launch: plan lanes turning_lanes head_groups work threads);
    assert_same_layout!(RowsPlan: batch tokens pairs start step id_kind id_offset axis_stride
        batch_stride token_stride);
    assert_same_layout!(RowsLaunch: plan first_pair pair_count row_groups work threads radians fine
        coarse axes);
}

#[test]
fn id_kinds_have_one_numbering() {
    for (name, kind) in [
        ("U32", IdKind::U32),
        ("I64", IdKind::I64),
        ("F32", IdKind::F32),
    ] {
        assert!(
            HEADER.contains(&format!("ID_{name} = {}", kind as u64)),
            "{name}"
        );
    }
}

#[test]
fn metal_buffer_numbers_are_the_slots() {
    let check = |kernel: &str, arguments: &[(&str, usize)]| {
        let signature = between(METAL, kernel, "{");
        assert_eq!(signature.matches("[[buffer(").count(), arguments.len());
        for (name, slot) in arguments {
            assert!(
                signature.contains(&format!(" {name} [[buffer({slot})]]")),
                "{name}"
            );
        }
    };
    use plan::slot::{COUNT, DST, SRC, TABLE};
    let buffers = [
        ("q_src", SRC[0]),
        ("q_dst", DST[0]),
        ("k_src", SRC[1]),
        ("k_dst", DST[1]),
    ];
    check(
        "kernel void name(",
        &[&buffers[..], &[("table", TABLE), ("launch", COUNT)]].concat(),
    );
    check(
        "kernel void rope_rows_f32(",
        &[
            ("table", rows::slot::TABLE),
            ("ids", rows::slot::IDS),
            ("launch", rows::slot::COUNT),
        ],
    );
}

#[cfg(feature = "cuda")]
#[test]
fn nvrtc_compiles_for_old_and_future_gpus() -> candle_core::Result<()> {
    use crate::ops::cuda::compile;

    for architecture in [75, 80, 90] {
        let ptx = compile(architecture)?;
        assert!(ptx.contains(&format!(".target sm_{architecture}")));
        assert_eq!(ptx.contains("cvt.rn.bf16.f32"), architecture >= 80);
        // CI assembles these, and inspects the machine code.
        if let Some(folder) = std::env::var_os("ROPE_PTX_FOLDER") {
            std::fs::write(
                std::path::Path::new(&folder).join(format!("{architecture}.ptx")),
                ptx,
            )?;
        }
    }
    assert!(compile(9990)?.contains(".entry rope_packed_bf16"));
    assert!(compile(61).unwrap_err().to_string().contains("got sm_61"));
    Ok(())
}
