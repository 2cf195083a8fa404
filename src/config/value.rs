//! Numbers, text and lists as they pass from a front end to `resolve`, and as messages show them.

use serde_json::Value;

pub type Object = serde_json::Map<String, Value>;

/// Up to here an `f64` holds every whole number.
pub const MAX_WHOLE: f64 = (1u64 << 53) as f64;

/// A number in one form, so that `8192.0` equals `8192`. JSON has no NaN or infinity, so those
/// become their names, which every key that needs a number refuses.
pub fn number(x: f64) -> Value {
    match x {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if x.is_nan() => "NaN".into(),
        _ if x.fract() == 0.0 && x.abs() <= MAX_WHOLE => (x as i64).into(),
        _ => x.into(),
    }
}

/// Gives every number in a value the form of [`number`].
pub fn normalize_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(normalize_numbers),
        Value::Object(object) => object.values_mut().for_each(normalize_numbers),
        Value::Number(x) if x.is_f64() => *value = x.as_f64().map_or(Value::Null, number),
        _ => {}
    }
}

/// A value as an error message shows it.
pub fn quote(value: &Value) -> String {
    printable(&value.to_string())
}

/// Text from a file, made fit for a one-line message.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 80;
    let mut chars = text.chars();
    let mut shown = String::new();
    for c in chars.by_ref().take(MAX_CHARS) {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    if chars.next().is_some() {
        shown.push('…');
    }
    shown
}
