//! A server that has kernels of its own, and takes only the reader.

use candle_rope::{Error, ErrorKind, RopeConfig};

fn main() -> Result<(), Error> {
    let json = r#"{"model_type": "llama", "head_dim": 4, "rope_theta": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 2}}"#;
    let frequencies = RopeConfig::from_json(json)?.frequencies(1)?;
    let (found, expected) = (frequencies.inv_freq(), [0.5, 0.05]);
    assert_eq!(found.len(), expected.len());
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 1e-15)
    );

    let unknown = RopeConfig::from_json(r#"{"model_type": "mine"}"#).unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::UnknownModel);
    println!("the reader ran");
    Ok(())
}
