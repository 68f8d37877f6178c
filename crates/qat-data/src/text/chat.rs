//! Conversations to text, by a model's chat template, as transformers' `apply_chat_template` does.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::encoding::read_text;
use crate::model_config::{SPECIAL_TOKENS, TOKENIZER_CONFIG, find_beside, read_object};

/// The key of a line's conversation.
pub const MESSAGES: &str = "messages";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// The names of the usual template, and of the one for conversations with tools.
const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// The most instructions for one conversation, which ends a template that never would.
const FUEL: u64 = 100_000_000;
/// What `strftime_now` gives. The date is fixed, so that a file always has the same tokens. It is
/// the one that Llama's templates fall back on.
const DATE: [(&str, &str); 11] = [
    ("%Y", "2024"),
    ("%y", "24"),
    ("%m", "07"),
    ("%B", "July"),
    ("%b", "Jul"),
    ("%d", "26"),
    ("%A", "Friday"),
    ("%a", "Fri"),
    ("%H", "12"),
    ("%M", "00"),
    ("%S", "00"),
];

/// A tokenizer's chat template, compiled.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Reads the template and the special tokens from the files beside a tokenizer.
    pub fn beside(tokenizer: &Path) -> Result<Self> {
        let mut environment = transformers_environment()?;
        let mut stated = serde_json::Value::Null;
        for name in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            let Some(path) = find_beside(tokenizer, name) else {
                continue;
            };
            for (key, value) in read_object(&path)? {
                let token = value.get("content").unwrap_or(&value).as_str();
                if key == "chat_template" {
                    stated = value;
                } else if let Some(token) = token.filter(|_| key.ends_with("_token")) {
                    environment.add_global(key, token);
                }
            }
        }
        let mut file = TOKENIZER_CONFIG;
        if let Some(path) = find_beside(tokenizer, TEMPLATE_FILE) {
            stated = read_text(&path)?.into();
            file = TEMPLATE_FILE;
        }
        for (name, source) in named_templates(&stated) {
            environment
                .add_template_owned(name.to_owned(), in_plain_jinja(source))
                .map_err(|error| anyhow!("cannot read the chat template in {file}: {error}"))?;
        }
        ensure!(
            environment.get_template(DEFAULT).is_ok(),
            "its '{MESSAGES}' need a chat template, but there is none beside {}, as \
             {TEMPLATE_FILE} or in {TOKENIZER_CONFIG}; name a `tokenizer` that has one, or a \
             `text_column`",
            tokenizer.display()
        );
        Ok(Self { environment })
    }

    /// Returns the text of a JSON object with `messages`, and perhaps `tools` and `documents`.
    pub fn render(&self, line: &str) -> Result<String> {
        // These values keep the order of their keys, which shows in a tool's description.
        let sample: Value = serde_json::from_str(line)?;
        let field = |key| match sample.get_attr(key) {
            Ok(value) if !value.is_undefined() => value,
            _ => Value::from(()),
        };
        let tools = field("tools");
        let template = match self.environment.get_template(TOOL_USE) {
            Ok(template) if !tools.is_none() => template,
            _ => self.environment.get_template(DEFAULT)?,
        };
        let context = minijinja::context! {
            messages => checked_messages(&field(MESSAGES))?,
            tools,
            documents => field("documents"),
            add_generation_prompt => false,
        };
        template
            .render(context)
            .map_err(|error| anyhow!("the chat template fails: {error}"))
    }
}

/// Returns the templates of a configuration, which has one or a list of named ones.
fn named_templates(stated: &serde_json::Value) -> Vec<(&str, &str)> {
    if let Some(source) = stated.as_str() {
        return vec![(DEFAULT, source)];
    }
    let entries = stated.as_array().into_iter().flatten();
    entries
        .filter_map(|entry| Some((entry["name"].as_str()?, entry["template"].as_str()?)))
        .filter(|(name, _)| [DEFAULT, TOOL_USE].contains(name))
        .collect()
}

/// Returns the messages without their null fields, which a template would print.
fn checked_messages(messages: &Value) -> Result<Vec<Value>> {
    ensure!(
        messages.kind() == ValueKind::Seq && messages.len() > Some(0),
        "it needs a list of '{MESSAGES}', each with a 'role' and a 'content'"
    );
    let mut checked = Vec::new();
    for (number, message) in (1..).zip(messages.try_iter()?) {
        let fields = message.as_object().and_then(|it| it.try_iter_pairs());
        let fields = fields.into_iter().flatten();
        let fields: IndexMap<String, Value> = fields
            .filter(|(_, value)| !value.is_none())
            .map(|(key, value)| (key.to_string(), value))
            .collect();
        let role = fields.get("role").and_then(Value::as_str);
        role.with_context(|| format!("message {number} has no 'role'"))?;
        if fields.len() == 1 {
            bail!("message {number} has no 'content'");
        }
        checked.push(Value::from_pairs(fields));
    }
    Ok(checked)
}

/// Returns an environment with the settings and the functions that transformers gives a template.
fn transformers_environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    let mut syntax = SyntaxConfig::builder();
    environment.set_syntax(syntax.trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| {
        DATE.iter()
            .fold(format, |text, (code, value)| text.replace(code, value))
    });
    Ok(environment)
}

/// Writes JSON as Python's `json.dumps` does. Jinja's own filter also escapes it for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        let message = "tojson does not take ensure_ascii=true";
        return Err(Error::new(ErrorKind::InvalidOperation, message));
    }
    let escaped = minijinja::filters::tojson(value, None, options)?.to_string();
    let restored = |part: &str| {
        ['<', '>', '&', '\'']
            .iter()
            .fold(part.into(), |text: String, &mark| {
                text.replace(&format!("\\u{:04x}", u32::from(mark)), &mark.to_string())
            })
    };
    // What follows an escaped backslash is no escape.
    Ok(Vec::from_iter(escaped.split(r"\\").map(restored)).join(r"\\"))
}

/// Gives a template the line ends that Jinja would, and replaces transformers' own block
/// `generation`, which only marks the assistant's part, by one that does nothing.
fn in_plain_jinja(source: &str) -> String {
    let mut plain = source.replace("\r\n", "\n");
    for opening in ["{%", "{%-"] {
        for (own, usual) in [("generation", "if true"), ("endgeneration", "endif")] {
            plain = plain.replace(&format!("{opening} {own} "), &format!("{opening} {usual} "));
        }
    }
    plain
}
