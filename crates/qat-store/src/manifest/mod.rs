//! The manifest of an artifact folder: what the passes found and decided, as JSON.

mod convert;
mod format;

use std::io::Write;

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_passes::pipeline::Description;
use serde_json::Value;

use crate::migrations::upgrade_manifest;
use crate::version::{DAMAGED, parse_versioned, with_version};
use format::StoredManifest;

/// The contents of a manifest, in the types of the passes.
#[derive(Clone)]
pub struct Manifest {
    /// Whether the folder's copy of the source model has a data file.
    pub source_has_external_data: bool,
    /// What the passes found and decided.
    pub description: Description,
}

impl Manifest {
    /// Reads the manifest of this release or of an earlier one.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let mut fields: Value = parse_versioned(json)?;
        upgrade_manifest(&mut fields);
        let stored = serde_json::from_value::<StoredManifest>(fields);
        Ok(stored
            .context(DAMAGED)
            .with_kind(ErrorKind::InvalidArtifacts)?
            .into())
    }

    /// Writes the manifest in the present format.
    pub fn write(&self, file: impl Write) -> Result<()> {
        let stored = StoredManifest::from(self.clone());
        Ok(serde_json::to_writer_pretty(file, &with_version(&stored))?)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;

    fn fixture(name: &str) -> String {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
        std::fs::read_to_string(fixtures.join(name).join("qat_manifest.json")).unwrap()
    }

    fn written_back(json: &str) -> String {
        let mut written = Vec::new();
        Manifest::parse(json.as_bytes())
            .unwrap()
            .write(&mut written)
            .unwrap();
        String::from_utf8(written).unwrap()
    }

    #[test]
    fn the_fixtures_are_written_back_equal_but_for_the_fields_that_came_later() {
        for name in [
            "format-1",
            "format-1-finetune",
            "format-1-images",
            "format-1-texts",
        ] {
            let original = fixture(name);
            let written = written_back(&original);
            let mut written_lines = written.lines().map(|line| line.trim_end_matches(','));
            for line in original.lines().map(|line| line.trim_end_matches(',')) {
                assert!(
                    written_lines.any(|own| own == line),
                    "{name} has lost or moved {line}"
                );
            }
            assert_eq!(written_back(&written), written, "{name}");
        }
    }

    #[test]
    fn a_manifest_that_lacks_only_its_revision_keeps_every_other_byte() {
        let original = fixture("format-1-finetune");
        assert_eq!(
            written_back(&original).replacen("  \"revision\": 0,\n", "", 1),
            original
        );
    }

    #[test]
    fn the_names_that_no_fixture_has_are_pinned() {
        let original: Value =
            serde_json::from_str(&written_back(&fixture("format-1-finetune"))).unwrap();
        let cases = [
            ("/loss", "mse l1 bce-with-logits distill own external"),
            ("/optimizer", "sgd"),
            (
                "/heads/0/profile/meaning",
                "classes chances embedding numbers detections",
            ),
            ("/quantizers/0/origin", "float-weight"),
            (
                "/quantizers/0/spec/dtype",
                "int4 uint4 int16 uint16 int32 uint32",
            ),
            (
                "/quantizers/0/spec/dtype",
                "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz",
            ),
        ];
        for (pointer, names) in cases {
            for name in names.split(' ') {
                let mut changed = original.clone();
                *changed.pointer_mut(pointer).unwrap() = json!(name);
                changed["ort_frozen"] = json!(["w"]);
                let written: Value =
                    serde_json::from_str(&written_back(&changed.to_string())).unwrap();
                assert_eq!(written, changed);
            }
        }
    }

    #[test]
    fn a_damaged_or_newer_manifest_is_invalid() {
        for json in ["", r#"{"format_version": 1}"#, r#"{"format_version": 2}"#] {
            let error = Manifest::parse(json.as_bytes()).err().unwrap();
            assert_eq!(
                ErrorKind::of(&error),
                Some(ErrorKind::InvalidArtifacts),
                "{error:#}"
            );
        }
    }
}
