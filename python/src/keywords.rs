//! Turns keyword arguments into a command's flags, and describes those flags as keywords.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Command};
use pyo3::prelude::*;

use crate::error::{Kind, raise};

/// The flags that mean nothing in Python.
const NOT_KEYWORDS: [&str; 2] = ["help", "json"];

/// The value of a keyword, as `onnx_qat._options.spelled` gives it.
#[derive(FromPyObject)]
pub enum Value {
    Switch(bool),
    One(OsString),
    Several(Vec<OsString>),
}

/// Returns the definition of a command.
pub fn definition(name: &str) -> PyResult<Command> {
    let missing = || raise(Kind::InvalidOption, format!("there is no command '{name}'"));
    qat_cli::Call::definition(name).ok_or_else(missing)
}

/// Returns each flag of a command with its keyword.
fn keywords(command: &Command) -> impl Iterator<Item = (String, &Arg)> {
    command.get_arguments().filter_map(|flag| {
        let long = flag.get_long()?;
        let is_keyword = !flag.is_hide_set() && !NOT_KEYWORDS.contains(&long);
        is_keyword.then(|| (long.replace('-', "_"), flag))
    })
}

fn value_name(flag: &Arg) -> &str {
    let first = flag.get_value_names().and_then(<[_]>::first);
    first.map_or("", |name| name.as_str())
}

fn is_repeated(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append) && flag.get_value_delimiter().is_none()
}

/// Whether the flag may stand without a value.
fn is_switch(flag: &Arg) -> bool {
    (flag.get_num_args()).is_some_and(|count| count.min_values() == 0)
}

/// Returns the words of a command line that say what a keyword does.
pub fn words(command: &Command, keyword: &str, value: &Value) -> PyResult<Vec<OsString>> {
    let Some((_, flag)) = keywords(command).find(|(own, _)| own == keyword) else {
        return Err(unknown(command, keyword));
    };
    let bare = OsString::from(format!("--{}", keyword.replace('_', "-")));
    let with = |value: &OsString| [bare.clone(), value.clone()].join("=".as_ref());
    Ok(match value {
        Value::Switch(true) if is_switch(flag) => vec![bare.clone()],
        Value::Switch(false) if is_switch(flag) && value_name(flag) != "BOOL" => Vec::new(),
        Value::Switch(is_on) => vec![with(&is_on.to_string().into())],
        Value::One(value) => vec![with(value)],
        Value::Several(values) if is_repeated(flag) => values.iter().map(with).collect(),
        Value::Several(values) => {
            let name = value_name(flag);
            let separator = ["..", "x"].into_iter().find(|own| name.contains(own));
            vec![with(&values.join(separator.unwrap_or(",").as_ref()))]
        }
    })
}

fn unknown(command: &Command, keyword: &str) -> PyErr {
    let similarity = |own: &String| strsim::jaro(own, keyword);
    let nearest = keywords(command)
        .map(|(own, _)| own)
        .filter(|own| similarity(own) > 0.8)
        .max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    let hint = nearest.map(|own| format!("; did you mean `{own}`?"));
    let message = format!("there is no option `{keyword}`{}", hint.unwrap_or_default());
    raise(Kind::InvalidOption, message)
}

/// Spells the flags that a text names as keywords, without their value names.
pub fn with_keywords(command: &Command, text: &str) -> String {
    let mut flags = Vec::from_iter(keywords(command));
    // One flag may be the start of another.
    flags.sort_by_key(|(keyword, _)| std::cmp::Reverse(keyword.len()));
    flags.iter().fold(text.into(), |text, (keyword, flag)| {
        let spelled = format!("`{keyword}`");
        let text = text.replace(&format!("'{flag}'"), &spelled);
        text.replace(&format!("--{}", keyword.replace('_', "-")), &spelled)
    })
}

/// Does what [`with_keywords`] does, for the command with this name.
#[pyfunction(name = "with_keywords")]
pub fn reworded(command: &str, text: &str) -> PyResult<String> {
    Ok(if text.contains("--") {
        with_keywords(&definition(command)?, text)
    } else {
        text.into()
    })
}

/// Returns the keyword, the Python type and the help of each of a command's options.
#[pyfunction]
pub fn describe_options(command: &str) -> PyResult<Vec<(String, String, String)>> {
    let command = definition(command)?;
    let describe = |(keyword, flag): (String, &Arg)| {
        let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        (keyword, python_type(flag), with_keywords(&command, &help))
    };
    Ok(keywords(&command).map(describe).collect())
}

/// Returns the annotation for a flag's keyword. `onnx_qat._options` defines the names in it.
fn python_type(flag: &Arg) -> String {
    let parsed = flag.get_value_parser().type_id();
    let is_any = |types: &[TypeId]| types.iter().any(|own| parsed == *own);
    let choices = flag.get_possible_values();
    let name = value_name(flag);
    let single = if is_any(&[TypeId::of::<bool>()]) {
        return "bool".into();
    } else if is_any(&[
        TypeId::of::<usize>(),
        TypeId::of::<u64>(),
        TypeId::of::<i64>(),
    ]) {
        "int".into()
    } else if is_any(&[TypeId::of::<f32>(), TypeId::of::<f64>()]) {
        "float".into()
    } else if is_any(&[TypeId::of::<PathBuf>()]) {
        "PathLike".into()
    } else if !choices.is_empty() {
        let quoted = choices.iter().map(|own| format!("{:?}", own.get_name()));
        format!("Literal[{}]", Vec::from_iter(quoted).join(", "))
    } else if name.contains('=') {
        return "Assignments".into();
    } else if is_any(&[TypeId::of::<String>()]) && is_repeated(flag) {
        "str".into()
    } else {
        return "Setting".into();
    };
    if matches!(flag.get_action(), ArgAction::Append) {
        format!("{single} | Sequence[{single}]")
    } else {
        single
    }
}
