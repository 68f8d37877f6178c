//! Texts, which a tokenizer turns into a model's inputs.

use anyhow::Result;
use qat_data::{DataOptions, Dataset};
use qat_graph::{DType, Extent, ValueInfo};

use crate::{assert_error, folder, input, labels, names, open, options};

const TOKENIZER: &str = r#"{"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "model": {"type": "WordLevel", "unk_token": "[UNK]",
              "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "good": 4, "bad": 5, "film": 6, ",": 7, "\"": 8}}}"#;

/// Returns an input with a value for each token. A length of 0 may vary.
fn tokens(name: &str, length: usize) -> ValueInfo {
    ValueInfo::new(
        name,
        DType::Int32,
        [
            Extent::Unknown,
            Extent::from((length > 0).then_some(length)),
        ],
    )
}

/// Returns the ids, the mask, the token types and the labels.
fn tokenized(
    name: &str,
    text: &str,
    length: usize,
    change: impl FnOnce(&mut DataOptions),
) -> Result<Vec<Vec<i64>>> {
    let [ids, mask, types] =
        ["input_ids", "attention_mask", "token_type_ids"].map(|name| tokens(name, length));
    read(name, text, &[ids, mask, types, labels()], change)
}

fn read(
    name: &str,
    text: &str,
    inputs: &[ValueInfo],
    change: impl FnOnce(&mut DataOptions),
) -> Result<Vec<Vec<i64>>> {
    let files = folder(&[
        (name, text.as_bytes()),
        ("tokenizer.json", TOKENIZER.as_bytes()),
    ]);
    let mut given =
        options(|options| options.tokenizer = Some(files.path().join("tokenizer.json")));
    change(&mut given);
    let whole = Dataset::open_with(&files.path().join(name), &given)?
        .select(inputs)?
        .whole()?;
    Ok(whole
        .iter()
        .map(|tensor| tensor.to_i64().to_vec())
        .collect())
}

#[test]
fn text_is_tokenized_padded_and_cut_to_the_models_length() {
    let expected = [
        vec![1, 4, 7, 6, 2, 1, 5, 2, 3, 3],
        vec![1, 1, 1, 1, 1, 1, 1, 1, 0, 0],
        vec![0; 10],
        vec![1, 0],
    ];
    for (name, text) in [
        (
            "t.csv",
            "text,label\n\"good,\nfilm\",positive\nbad,negative\n",
        ),
        (
            "t.csv",
            "id,sentence,stars\nr1,\"good, film\",1\nr2,bad,0\n",
        ),
        ("t.tsv", "good, film\t1\nbad\t0\n"),
        ("t.tsv", "label\tsentence\n1\t\"good, film\"\n0\tbad\n"),
    ] {
        assert_eq!(
            tokenized(name, text, 0, |_| {}).unwrap(),
            expected,
            "{text}"
        );
    }
    let table = "good, film\t1\nbad\t0\n";
    assert_eq!(
        tokenized("t.tsv", table, 4, |_| {}).unwrap()[0],
        [1, 4, 7, 2, 1, 5, 2, 3]
    );
    assert_eq!(
        tokenized("t.tsv", table, 4, |options| options.max_length = Some(3)).unwrap()[0],
        [1, 4, 2, 3, 1, 5, 2, 3]
    );
    assert_eq!(
        tokenized("t.tsv", "\"good\t1\nbad\t0\n", 0, |_| {}).unwrap()[0],
        [1, 8, 4, 2, 1, 5, 2, 3]
    );
}

#[test]
fn two_texts_are_a_pair_only_when_both_are_named() {
    let table = "first,second,label\ngood,bad film,1\n";
    assert_error(
        tokenized("t.csv", table, 0, |_| {}),
        &["'first', 'second'", "`text_column`"],
    );
    let pair = tokenized("t.csv", table, 0, |options| {
        options.text_columns = names(&["first", "second"])
    })
    .unwrap();
    assert_eq!(pair[0], [1, 4, 2, 5, 6, 2]);
    assert_eq!(pair[2], [0, 0, 0, 1, 1, 1]);

    assert_error(
        tokenized("t.tsv", "good\t1\n", 2, |_| {}),
        &["length of 2", "2 special tokens"],
    );
    assert_error(
        tokenized("t.csv", table, 0, |options| {
            options.tokenizer = Some("vocab.txt".into())
        }),
        &["vocab.txt", "tokenizer.json"],
    );
    let untokenized = open(&[("t.csv", b"text,label\ngood,1\n")]);
    assert_error(
        untokenized.and_then(|data| {
            data.select(&[input("x", DType::Float32, &[2]), labels()])?
                .whole()
        }),
        &["`tokenizer`"],
    );
}

#[test]
fn lines_of_text_and_of_json_read_alike_in_every_spelling() {
    let ids = [tokens("input_ids", 0)];
    let expected = [[1, 4, 7, 6, 2, 1, 5, 2, 3, 3]];
    for (name, text) in [
        ("t.txt", "good, film\nbad\n"),
        ("t.txt", "\u{feff}good, film\r\n\r\n  \r\nbad"),
        (
            "t.jsonl",
            "{\"text\": \"good, film\"}\n{\"text\": \"bad\"}\n",
        ),
        (
            "t.jsonl",
            "\u{feff}{\"id\": 1, \"text\": \"good,\\nfilm\"}\r\n\r\n{\"text\": \"b\\u0061d\", \"id\": 2}",
        ),
    ] {
        assert_eq!(read(name, text, &ids, |_| {}).unwrap(), expected, "{text}");
    }
    assert_error(
        read(
            "t.jsonl",
            "{\"text\": \"good\"}\n{\"text\": \"bad\n",
            &ids,
            |_| {},
        ),
        &["t.jsonl", "line 2"],
    );
    assert_error(read("t.txt", "\n", &ids, |_| {}), &["t.txt"]);
}

#[test]
fn a_language_model_gets_a_long_file_in_full_windows() {
    let windows = |text: &str, pack| {
        let inputs = ["input_ids", "labels"].map(|name| tokens(name, 0));
        read("t.txt", text, &inputs, |options| {
            options.next_token = true;
            options.max_length = Some(5);
            options.pack = pack;
        })
        .unwrap()
    };
    let text = "good film\n\nbad\nbad , good\nfilm";
    let packed = windows(text, None);
    assert_eq!(packed[0], [1, 4, 6, 5, 2, 1, 5, 7, 4, 2, 1, 7, 4, 6, 2]);
    assert_eq!(packed[1][..5], [4, 6, 5, 2, -100]);
    assert_eq!(
        windows(text, Some(false))[0][..10],
        [1, 4, 6, 2, 3, 1, 5, 2, 3, 3]
    );
}

/// Returns the ids of conversations, with these files beside the tokenizer.
fn chat_ids(lines: &str, beside: &[(&str, &str)]) -> Result<Vec<i64>> {
    let own = [("t.jsonl", lines), ("tokenizer.json", TOKENIZER)];
    let all = own
        .iter()
        .chain(beside)
        .map(|(name, text)| (*name, text.as_bytes()));
    let files = folder(&Vec::from_iter(all));
    let given = options(|options| options.tokenizer = Some(files.path().join("tokenizer.json")));
    let data = Dataset::open_with(&files.path().join("t.jsonl"), &given)?;
    Ok(data.select(&[tokens("input_ids", 0)])?.whole()?[0]
        .to_i64()
        .to_vec())
}

const CHAT: &str = r#"{"id": 1, "messages": [{"role": "good", "content": " FILM "}, {"role": "bad", "content": "film", "name": null}]}"#;

#[test]
fn conversations_go_through_the_chat_template_and_get_no_other_special_tokens() {
    let template = "{% for m in messages %}{% generation %}{{ m.role }} {{ m.content.strip().lower() }}\
        {{ m.name }}{{ eos_token }}{% endgeneration %}{% endfor %}{% if add_generation_prompt %}bad{% endif %}";
    let expected = [4, 6, 7, 5, 6, 7];
    let named = serde_json::json!([{"name": "default", "template": template}]);
    for stated in [template.into(), named] {
        let config = serde_json::json!({"eos_token": {"content": ","}, "chat_template": stated});
        let beside = [("tokenizer_config.json", &*config.to_string())];
        assert_eq!(chat_ids(CHAT, &beside).unwrap(), expected);
    }
    let beside = [
        (
            "tokenizer_config.json",
            r#"{"eos_token": ",", "chat_template": "bad"}"#,
        ),
        ("chat_template.jinja", template),
    ];
    assert_eq!(chat_ids(CHAT, &beside).unwrap(), expected);
}

#[test]
fn what_stops_a_chat_template_is_named_with_its_line() {
    let with = |lines: &str, template| chat_ids(lines, &[("chat_template.jinja", template)]);
    assert_error(chat_ids(CHAT, &[]), &["t.jsonl", "need a chat template"]);
    assert_error(with(CHAT, "{% for %}"), &["chat_template.jinja", "syntax"]);
    assert_error(
        with(CHAT, "{{ raise_exception('no turns') }}"),
        &["line 1", "no turns"],
    );
    for (second, expected) in [
        (r#"{"text": "good"}"#, "a list of 'messages'"),
        (r#"{"messages": []}"#, "a list of 'messages'"),
        (r#"{"messages": ["good"]}"#, "message 1 has no 'role'"),
        (
            r#"{"messages": [{"role": "user"}]}"#,
            "message 1 has no 'content'",
        ),
    ] {
        assert_error(
            with(&format!("{CHAT}\n\n{second}"), "good"),
            &["line 3", expected],
        );
    }
}

#[test]
fn each_token_is_labelled_with_the_next_and_positions_follow_the_mask() {
    let inputs = ["input_ids", "position_ids", "labels"].map(|name| tokens(name, 0));
    let found = read("t.txt", "good film\nbad\n", &inputs, |options| {
        options.next_token = true
    })
    .unwrap();
    assert_eq!(
        found,
        [
            [1, 4, 6, 2, 1, 5, 2, 3],
            [0, 1, 2, 3, 0, 1, 2, 2],
            [4, 6, 2, -100, 5, 2, -100, -100]
        ]
    );
}

#[test]
fn a_words_tag_goes_to_its_first_token() {
    let inputs = ["input_ids", "labels"].map(|name| tokens(name, 6));
    let expected = [[1, 4, 7, 6, 2, 3], [-100, 1, -100, 0, -100, -100]];
    let named = |options: &mut DataOptions| options.classes = names(&["O", "B"]);
    for (name, text) in [
        (
            "t.jsonl",
            r#"{"tokens": ["good,", "film"], "ner_tags": [1, 0]}"#,
        ),
        (
            "t.jsonl",
            r#"{"tokens": ["good,", "film"], "labels": ["B", "O"]}"#,
        ),
        ("t.tsv", "text\tlabel\ngood, film\tB O\n"),
    ] {
        assert_eq!(
            read(name, text, &inputs, named).unwrap(),
            expected,
            "{text}"
        );
    }
    let short = r#"{"tokens": ["good", "film"], "ner_tags": [1]}"#;
    assert_error(
        read("t.jsonl", short, &inputs, |_| {}),
        &["line 1", "2 words, but 1 tags"],
    );
}

fn ids_of(name: &str, text: &str, change: impl FnOnce(&mut DataOptions)) -> Result<Vec<i64>> {
    Ok(read(name, text, &[tokens("input_ids", 0)], change)?.remove(0))
}

#[test]
fn a_second_text_is_not_dropped_but_an_id_is() {
    for table in [
        "question\tsentence\tlabel\ngood\tbad film\t0\n",
        "title\ttext\tlabel\ngood film\tbad\t0\n",
    ] {
        assert_error(ids_of("t.tsv", table, |_| {}), &["`text_column`"]);
    }
    assert_eq!(
        ids_of(
            "t.tsv",
            "id\ttext\tlabel\tlabel_text\nr1\tbad\t0\tvery bad\n",
            |_| {}
        )
        .unwrap(),
        [1, 5, 2]
    );
}

#[test]
fn a_header_above_texts_is_no_sample() {
    let expected = [1, 4, 2, 1, 5, 2];
    assert_error(
        ids_of("t.csv", "review\ngood\nbad\n", |_| {}),
        &["line 1", "'review'", "`header`"],
    );
    assert_eq!(
        ids_of("t.csv", "review\ngood\nbad\n", |options| options.header =
            Some(true))
        .unwrap(),
        expected
    );
    for table in [
        "0,1\ngood,1\nbad,0\n",
        "Details,Values\ntext,label\ngood,1\nbad,0\n",
    ] {
        assert_eq!(ids_of("t.csv", table, |_| {}).unwrap(), expected, "{table}");
    }
    assert_error(
        ids_of("t.tsv", "good film\nbad\t0\ngood\t1\n", |_| {}),
        &["line 1 has 1 cells"],
    );
}

#[test]
fn a_stray_quote_swallows_no_rows() {
    for rest in [
        "0,good\n0,good\n",
        "0,good\n0,\"good, film\"\n",
        "0,good\n0,good\"\n",
    ] {
        assert_error(
            ids_of(
                "t.csv",
                &format!("label,text\n0,good\n1,\"bad\n{rest}"),
                |_| {},
            ),
            &["line 3", "quote"],
        );
    }
    assert_eq!(
        ids_of("t.tsv", "label\ttext\n1\t\"bad\n0\tgood\"\n", |_| {}).unwrap(),
        [1, 8, 5, 2, 1, 4, 8, 2]
    );
}

#[test]
fn one_column_between_tabs_may_hold_commas() {
    let expected = [1, 4, 7, 6, 2, 1, 5, 7, 6, 2];
    assert_eq!(
        ids_of("t.tsv", "text\ngood, film\nbad, film\n", |_| {}).unwrap(),
        expected
    );
}

#[test]
fn utf_16_without_its_mark_is_refused() {
    assert_error(
        ids_of("t.txt", "g\0o\0o\0d\0", |_| {}),
        &["line 1", "NUL", "UTF-8"],
    );
}

#[test]
fn both_formats_of_tokenizer_json_give_the_same_pairs() {
    let second_format = r#"{"version": "2.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "TemplateProcessing", "single": [{"ids": [1]}, {"seq": "A"}, {"ids": [2]}],
            "pair": [{"ids": [1]}, {"seq": "A"}, {"ids": [2]}, {"seq": "B", "type_id": 1}, {"ids": [2], "type_id": 1}]},
        "model": {"type": "WordLevel", "unk_token": "[UNK]",
                  "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "good": 4, "bad": 5, "film": 6}}}"#;
    for tokenizer in [TOKENIZER, second_format] {
        let files = folder(&[("t.json", tokenizer.as_bytes())]);
        let pairs = tokenized(
            "t.csv",
            "a,b,label\ngood,bad film bad film,1\nbad,good,0\n",
            6,
            |options| {
                options.text_columns = names(&["a", "b"]);
                options.tokenizer = Some(files.path().join("t.json"));
            },
        );
        let pairs = pairs.unwrap();
        assert_eq!(pairs[0], [1, 4, 2, 5, 6, 2, 1, 5, 2, 4, 2, 3]);
        assert_eq!(pairs[2], [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 0]);
    }
}
