//! What the definitions of options have in common.
//!
//! An option is one field of a struct that derives [`clap::Args`] and [`serde::Serialize`]. The
//! first paragraph of its doc comment is its help, its `#[arg]` attribute has its name and parser,
//! and the struct's `Default` has its default. Front ends update a default value of the struct from
//! what the user gave, so the attribute sets no default: a field that is no `Option`, `Vec` or
//! plain switch has `required = false`. Resuming and the ranks compare its [`settings`].
//!
//! Messages and help name an option in backticks, as `class_axis` or `loss=distill`, and each
//! front end spells that in its own way.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Arg, ArgAction};
use serde::Serialize;
use serde_json::Value;

/// Options by name, each with its value as text.
pub type Settings = BTreeMap<String, String>;

/// The value of a setting whose option is `None`.
pub const NOT_SET: &str = "not set";

/// Lists the serialized fields of an options struct. Each is named as messages name an option.
pub fn settings(options: &impl Serialize) -> Result<Settings> {
    // Text keeps an f32's shortest digits, where a `Value` would widen it.
    let fields: BTreeMap<String, Value> = serde_json::from_str(&serde_json::to_string(options)?)?;
    let text = |value: Value| match value {
        Value::Null => NOT_SET.to_owned(),
        Value::Bool(is_on) => if is_on { "on" } else { "off" }.to_owned(),
        Value::String(text) => text,
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    };
    Ok(fields
        .into_iter()
        .map(|(name, value)| (format!("`{name}`"), text(value)))
        .collect())
}

/// Spells each option that a text names as a flag: `` `class_axis` `` as `--class-axis`, and
/// `` `loss=mse` `` as `--loss mse`.
///
/// `separator_of` takes a flag without its dashes. It returns what stands between that flag and its
/// value, or `None` if there is no such flag. An option starts a word, so backticks within a path
/// or a quoted name stay as they are.
pub fn with_flags(text: &str, separator_of: impl Fn(&str) -> Option<char>) -> String {
    let as_flag = |option: &str| {
        let name = option.split('=').next()?;
        let is_name = name
            .chars()
            .all(|letter| letter.is_ascii_lowercase() || letter == '_');
        let long = name.replace('_', "-");
        let separator = separator_of(&long).filter(|_| is_name)?;
        Some(match option.split_once('=') {
            Some((_, value)) => format!("--{long}{separator}{value}"),
            None => format!("--{long}"),
        })
    };
    let mut result = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('`') {
        result += before;
        let starts_word = result.is_empty() || result.ends_with([' ', '(', '\n']);
        if starts_word
            && let Some((option, tail)) = after.split_once('`')
            && let Some(flag) = as_flag(option)
        {
            result += &flag;
            rest = tail;
        } else {
            result.push('`');
            rest = after;
        }
    }
    result + rest
}

/// Parses one of these values, each spelled as it displays.
pub fn one_of<T: Copy + Display + Send + Sync>(
    values: &'static [T],
) -> impl TypedValueParser<Value = T> {
    let find = move |name: String| {
        let found = values
            .iter()
            .copied()
            .find(|value| value.to_string() == name);
        found.ok_or("no such value")
    };
    PossibleValuesParser::new(values.iter().map(T::to_string)).try_map(find)
}

/// Parses a whole number of 1 or more.
pub fn at_least_one<T: TryFrom<u64>>() -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..)
}

/// Parses a finite number of 0 or more.
pub fn non_negative(text: &str) -> Result<f32, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|value: &f32| *value >= 0.0 && value.is_finite());
    number.ok_or("expected a number of 0 or more")
}

/// Parses `NAME=VALUE`.
pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text
        .rsplit_once('=')
        .ok_or("expected a name, '=' and a value")?;
    Ok((name.into(), value.into()))
}

/// Adds `#[arg(switch())]`, for a `bool` whose default differs between commands.
pub trait Switch {
    /// Makes the option turn on by itself or with `=true`, and turn off with `=false`.
    #[must_use]
    fn switch(self) -> Self;
}

impl Switch for Arg {
    fn switch(self) -> Self {
        self.action(ArgAction::Set)
            .required(false)
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .hide_possible_values(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_become_flags_and_other_backticks_stay() {
        let spelled = |text| with_flags(text, |_| Some(' '));
        assert_eq!(
            spelled("`class_axis`, or `loss=mse`"),
            "--class-axis, or --loss mse"
        );
        for text in [
            "x`data`y.onnx",
            "the node '`data`'",
            "run `qat train`",
            "one ` alone",
        ] {
            assert_eq!(spelled(text), text);
        }
    }
}
