//! Chat templates, rendered with Jinja as transformers sets it up.

use jiff::ZonedDateTime;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::{Environment, Error, ErrorKind, Value};

pub fn render(template: &str, variables: impl serde::Serialize) -> Result<String, Error> {
    // Python's Jinja reads every line ending of a template as "\n", and minijinja keeps them.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    environment().render_str(&without_generation_tags(template), variables)
}

fn environment() -> Environment<'static> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| {
        Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", strftime_now);
    // transformers always defines these two, and templates test them as Python would.
    jinja.add_global("tools", ());
    jinja.add_global("documents", ());
    jinja.add_test("iterable", |value: Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    jinja
}

/// The local time, in a format of C's `strftime`.
fn strftime_now(format: &str) -> Result<String, Error> {
    let as_in_c = Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(&ZonedDateTime::now())
        .to_string_with_config(&as_in_c, format)
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// transformers marks the text to train on with a `generation` block, which renders as a `with`
/// block does. minijinja takes no new tags, so we rename each one at which its parser stops. The
/// same words in a string or a comment stay as they are.
fn without_generation_tags(mut template: String) -> String {
    loop {
        let fault = Environment::new().template_from_str(&template).err();
        let Some(place) = fault.and_then(|error| error.range()) else {
            return template;
        };
        match template.get(place.clone()) {
            Some("generation") => template.replace_range(place, "with"),
            Some("endgeneration") => template.replace_range(place, "endwith"),
            _ => return template,
        }
    }
}
