//! Tables of numbers.

use anyhow::Result;
use qat_data::{DataOptions, Dataset, DecimalMark};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::{assert_error, folder, input, labels, names, open, open_with};

fn features() -> ValueInfo {
    input("x", DType::Float32, &[2])
}

fn read(text: &str, change: impl FnOnce(&mut DataOptions)) -> Result<Vec<Tensor>> {
    open_with(&[("t.csv", text.as_bytes())], change)?
        .select(&[features(), labels()])?
        .whole()
}

#[test]
fn every_dialect_reads_as_the_clean_file_does() {
    let clean = [
        Tensor::from_f32(&[3, 2], vec![0.5, 1.0, -2.0, 3.25, 4.0, 0.125]),
        Tensor::vector(&[1, 0, 1]),
    ];
    let plain = "a,b,label\n0.5,1,1\n-2,3.25,0\n4,0.125,1\n";
    let rows = plain.split_once('\n').unwrap().1;
    for text in [
        plain.into(),
        plain.trim_end().into(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")),
        plain.replace('\n', "\r"),
        plain.replace(',', "\t"),
        plain.replace(',', " | "),
        plain.replace(',', ";"),
        plain.replace(',', ";").replace('.', ","),
        format!("sep=;\n{}", plain.replace(',', ";")),
        plain.replace('\n', "\n\n,,\n  \n"),
        plain.replace('\n', ",\n"),
        format!("Measurements of May\n\n{plain}"),
        format!("Measurements,,\nfrom May, and from June\n{plain}"),
        format!(
            "\"a, or so\",\"b\",\"Label\"\n{}",
            rows.replace("3.25", "\"3.25\"")
        ),
        rows.into(),
        "label,a,b\n1.0,0.5,1\n0.0,-2,3.25\n1.0,4,0.125\n".into(),
        ",a,b,species\n0,0.5,1,rose\n1,-2,3.25,iris\n2,4,0.125,rose\n".into(),
        "0,1,2\n0.5,1,true\n-2,3.25,False\n4,0.125,TRUE\n".into(),
    ] {
        assert_eq!(
            read(&text, |_| {}).map_err(|error| format!("{error:#}")),
            Ok(clean.to_vec()),
            "{text:?}"
        );
    }
    let wide: Vec<u8> = format!("\u{feff}{}", plain.replace(',', "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(
        open(&[("t.TSV", &wide)])
            .unwrap()
            .select(&[features(), labels()])
            .unwrap()
            .whole()
            .unwrap(),
        clean
    );
}

#[test]
fn eval_data_takes_the_order_of_the_training_columns() {
    let first = open(&[("t.csv", b"a,b,label\n1,2,0\n")]).unwrap();
    for text in ["label,b,a\n1,4,3\n", "id,B,A,label\n7,4,3,1\n"] {
        let second = first
            .open_alike(&folder(&[("e.csv", text.as_bytes())]).path().join("e.csv"))
            .unwrap();
        let whole = second
            .select(&[features(), labels()])
            .unwrap()
            .whole()
            .unwrap();
        assert_eq!(
            whole,
            [
                Tensor::from_f32(&[1, 2], vec![3.0, 4.0]),
                Tensor::vector(&[1])
            ],
            "{text:?}"
        );
    }
    let renamed = first
        .open_alike(
            &folder(&[("e.csv", b"c,a,label\n3,4,1\n")])
                .path()
                .join("e.csv"),
        )
        .unwrap();
    assert_error(
        renamed.select(&[features(), labels()]),
        &["lacks 'b'", "`no_model_config`"],
    );
}

#[test]
fn eval_columns_that_share_a_name_stay_in_their_order() {
    let files = folder(&[("t.csv", b"a,b,a,label\n1,2,3,0\n")]);
    let path = files.path().join("t.csv");
    let second = Dataset::open(&path).unwrap().open_alike(&path).unwrap();
    let whole = second
        .select(&[input("x", DType::Float32, &[3])])
        .unwrap()
        .whole()
        .unwrap();
    assert_eq!(whole, [Tensor::from_f32(&[1, 3], vec![1.0, 2.0, 3.0])]);
}

#[test]
fn options_choose_columns_and_the_order_of_classes() {
    let table = "id,kind,a,b\n7,rose,1,2\n8,iris,3,4\n";
    let whole = read(table, |options| {
        options.skip_columns = names(&["1"]);
        options.label_columns = names(&["kind"]);
        options.classes = names(&["rose", "iris"]);
    });
    assert_eq!(
        whole.unwrap(),
        [
            Tensor::from_f32(&[2, 2], vec![1.0, 2.0, 3.0, 4.0]),
            Tensor::vector(&[0, 1])
        ]
    );

    let data = open_with(&[("t.csv", b"u,a,v,b\n0.5,1,1.5,2\n")], |options| {
        options.label_columns = names(&["v", "u"])
    })
    .unwrap();
    let by_name = [
        input("b", DType::Int64, &[]),
        input("a", DType::Float32, &[1]),
        input("target", DType::Float32, &[2]),
    ];
    assert_eq!(data.answers(&by_name[..2], ""), Some("target"));
    let whole = data.select(&by_name).unwrap().whole().unwrap();
    assert_eq!(
        whole,
        [
            Tensor::vector(&[2]),
            Tensor::from_f32(&[1, 1], vec![1.0]),
            Tensor::from_f32(&[1, 2], vec![1.5, 0.5])
        ]
    );
}

#[test]
fn a_table_with_only_features_has_no_labels() {
    let data = open(&[("t.csv", b"a,b\n0.5,1\n1.5,0\n")]).unwrap();
    assert_eq!(data.answers(&[features()], ""), None);
    assert_eq!(data.select(&[features()]).unwrap().count().unwrap(), 2);
    assert_error(
        data.select(&[features(), labels()]),
        &["all its columns feed the input 'x'"],
    );
}

#[test]
fn what_is_ambiguous_or_missing_is_named_with_its_line() {
    for (text, parts) in [
        (
            "1,2,0\n3,4,1\n",
            &["any of the columns '1', '2', '3'", "`label_column`"][..],
        ),
        (
            "a,b,c\n0.5,1.5,2.5\n",
            &["none of the columns", "`label_column`"],
        ),
        (
            "a,label,class\n0.5,1,1\n",
            &["any of the columns 'label', 'class'"],
        ),
        (
            "id,a,b,label\n1,0.5,1,1\n",
            &[
                "takes 2 numbers",
                "3 columns",
                "'id', 'a', 'b'",
                "`skip_column`",
            ],
        ),
        (
            "a,b,label\n1,2,0\n\n3,,1\n5,6,0\n",
            &["line 4", "column 'b'", "number is needed"],
        ),
        (
            "a,b,label\r\n1,2,0\r\n3,NaN,1\r\n5,6,0\r\n",
            &["line 3 has 'NaN'"],
        ),
        (
            "a,b,label\n1,2,0\n3,4,x\n5,6,0\n",
            &["line 3 has 'x' in the column 'label'"],
        ),
        ("a,b,label\n1,2,rose\n3,4,\n", &["line 3 has no label"]),
        (
            "a,b,label\n1,2,0\n3,4\n5,6,0\n",
            &["line 3 has 2 cells, but most have 3"],
        ),
        (
            "a,b,label\n1,2,0.5\n",
            &["line 2 has '0.5' in the column 'label'", "whole number"],
        ),
        ("a,b,label\n", &["no rows"]),
        ("\n\n", &["no rows"]),
    ] {
        assert_error(read(text, |_| {}), &[parts, &["t.csv"]].concat());
    }
    assert_error(
        read("a,b,c\n1,2,3\n", |options| {
            options.label_columns = names(&["d"])
        }),
        &["no column 'd'", "'a', 'b', 'c'"],
    );
    assert_error(
        open(&[("t.csv", b"a,b\n1,caf\xe9\n")]),
        &["line 2 is not UTF-8"],
    );
}

fn features_of(name: &str, text: &str, change: impl FnOnce(&mut DataOptions)) -> Result<Vec<f32>> {
    Ok(open_with(&[(name, text.as_bytes())], change)?
        .select(&[features()])?
        .whole()?
        .remove(0)
        .into_f32())
}

#[test]
fn thousands_are_told_from_fractions_by_the_tables_other_numbers() {
    for text in [
        "a;b\n7,5;2.979\n6;908\n",
        "a;b\n7.5;2,979\n6;908\n",
        "a\tb\n7,5\t2 979\n6\t908\n",
        "a,b\n7.5,\"2,979\"\n6,908\n",
        "a;b\n7,5;2.979,0\n6;908\n",
    ] {
        assert_eq!(
            features_of("t.csv", text, |_| {}).unwrap(),
            [7.5, 2979.0, 6.0, 908.0],
            "{text}"
        );
    }
    assert_eq!(
        features_of("t.csv", "a,b\n7,2.979\n6,908\n", |_| {}).unwrap(),
        [7.0, 2.979, 6.0, 908.0]
    );
    let doubtful = "a;b\n7;2.979\n6;908\n";
    assert_error(
        features_of("t.csv", doubtful, |_| {}),
        &["line 2", "'2.979'", "`decimal_mark=point`"],
    );
    let with_comma = |options: &mut DataOptions| options.decimal_mark = Some(DecimalMark::Comma);
    assert_eq!(
        features_of("t.csv", doubtful, with_comma).unwrap(),
        [7.0, 2979.0, 6.0, 908.0]
    );
}

#[test]
fn a_first_row_is_a_header_a_sample_or_refused() {
    for text in [
        "Na,Mg\n1.5,2\n3,4.5\n",
        "# a,b\n1.5,2\n3,4.5\n",
        "1.5,2,\n3,4.5,\n",
    ] {
        assert_eq!(
            features_of("t.csv", text, |_| {}).unwrap(),
            [1.5, 2.0, 3.0, 4.5],
            "{text}"
        );
    }
    for (text, parts) in [
        ("1.5,NA\n3,4.5\n5,6\n", &["line 1 has 'NA'"][..]),
        ("NaN,NaN\n3,4.5\n5,6\n", &["line 1 has 'NaN'"]),
        ("1.5,2x\n3,4.5\n5,6\n", &["line 1 has '2x'"]),
        ("0,1\n1.5,2.5\n3,4.5\n", &["line 1", "`header`"]),
        (
            "a,b\n1.5,2\na,b\n3,4.5\n5,6\n",
            &["line 3 repeats the header"],
        ),
        (
            ",a,b\nx,1.5,2\ny,3,4.5\nTotal,4.5,6.5\n",
            &["line 4 is the total"],
        ),
    ] {
        assert_error(features_of("t.csv", text, |_| {}), parts);
    }
    let numbered = |header| {
        features_of("t.csv", "0,1\n1.5,2.5\n", |options| {
            options.header = Some(header)
        })
        .unwrap()
    };
    assert_eq!(
        [numbered(true), numbered(false)],
        [vec![1.5, 2.5], vec![0.0, 1.0, 1.5, 2.5]]
    );
}

#[test]
fn an_accent_is_the_same_however_it_is_encoded() {
    let whole = read(
        "a,b,label\n1,2,ros\u{e9}\n3,4,rose\u{301}\n5,6,iris\n",
        |_| {},
    )
    .unwrap();
    assert_eq!(whole[1], Tensor::vector(&[1, 1, 0]));
}
