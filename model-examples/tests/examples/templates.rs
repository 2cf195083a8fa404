//! What published chat templates ask of Jinja. The expected texts are those of transformers.

use anyhow::Result;
use jiff::ZonedDateTime;
use serde_json::json;

use crate::support::Model;

#[path = "../../examples/common/template.rs"]
mod template;

fn render(source: &str) -> Result<String> {
    let variables = json!({ "content": "one\r\ntwo {% generation %}" });
    Ok(template::render(source, variables)?)
}

#[test]
#[rustfmt::skip]
fn templates_render_as_in_transformers() -> Result<()> {
    let cases = [
        ("é{% generation %}b{% endgeneration %}c", "ébc"),
        ("a\n  {% generation %}\nb\n  {% endgeneration %}\nc", "a\nb\nc"),
        ("a {%- generation -%} b {%-endgeneration-%} c", "abc"),
        ("{% for i in [1, 2] %}{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}", "12"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"),
        ("{% generation %}{{ '{% generation %}' }}{% endgeneration %}", "{% generation %}"),
        ("{% raw %}{% endgeneration %}{% endraw %}{# {% generation %} #}", "{% endgeneration %}"),
        ("a\r\n{% if true %}\r\nb\rc{{ 'd\r\ne' }}\r\n{% endif %}\r\nf\r\n", "a\nb\ncd\ne\nf"),
        (r"{{ 'a\r\nb' }}", "a\r\nb"),
        ("{{ content }}", "one\r\ntwo {% generation %}"),
        ("{% if tools is none and documents is none and tools is not iterable %}a{% endif %}", "a"),
        ("{% if [] is iterable and content is iterable and 1 is not iterable %}a{% endif %}", "a"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source)?, expected, "{source:?}");
    }
    for unbalanced in ["{% generation %}a", "a{% endgeneration %}"] {
        assert!(render(unbalanced).is_err(), "{unbalanced:?}");
    }
    Ok(())
}

#[test]
fn strftime_now_gives_the_local_date() -> Result<()> {
    const MONTHS: &str = "JanFebMarAprMayJunJulAugSepOctNovDec";
    let today = || {
        let now = ZonedDateTime::now();
        let (year, month, day) = (now.year(), now.month() as usize, now.day());
        let name = &MONTHS[3 * (month - 1)..3 * month];
        format!("{day:02} {name} {year}, {year}-{month:02}-{day}")
    };
    // Midnight may pass in between.
    let before = today();
    let found = render("{{ strftime_now('%d %b %Y, %Y-%m-%-d') }}")?;
    assert!([before, today()].contains(&found), "{found}");
    Ok(())
}

#[test]
fn llama_answers_the_same_with_a_date_a_generation_block_or_crlf() -> Result<()> {
    let model = Model::tiny("llama")?;
    let plain = std::fs::read_to_string(model.path("chat_template.jinja"))?;
    for template in [
        format!("{{% if strftime_now('%Y') | int > 2000 %}}\n{plain}{{% endif %}}"),
        format!("{{% generation %}}\n{plain}{{% endgeneration %}}"),
        plain.replace('\n', "\r\n"),
    ] {
        model.write("chat_template.jinja", template)?;
        model.check_chat(&[])?;
    }
    Ok(())
}
