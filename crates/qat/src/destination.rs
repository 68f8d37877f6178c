//! Where a job's model goes: into a file, or into a folder if it came from one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use qat_base::{ErrorKind, Monitor, WithKind};
use qat_data::Dataset;
use qat_graph::Model;
use qat_onnx::Loading;
use qat_passes::encoder_decoder::{EncoderDecoder, Part};
use qat_store::{Companions, Staging};

use crate::output::{ensure_not_input, file_size};
use crate::source::{ModelSource, read_parts};

/// What a result takes over from the form in which its source came.
#[derive(Clone)]
pub enum Packaging {
    File,
    /// A folder, with the parts that the model joins if it joins any.
    Folder(Arc<Companions>, Option<Arc<EncoderDecoder>>),
}

impl Packaging {
    /// Reads the small files of a source's folder, if it has one. Files of the job's `data` are not
    /// among them, as the user may not want to ship those.
    pub fn of<'a>(
        source: ModelSource,
        data: impl IntoIterator<Item = &'a Dataset>,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let Some(folder) = source.folder()? else {
            return Ok(Self::File);
        };
        let named = data.into_iter().filter_map(|data| data.files().first());
        let left_out: Vec<PathBuf> = named.cloned().chain(folder.model_files()).collect();
        let companions = folder.companions(&left_out, &|text| monitor.notice(text))?;
        let mut parts = None;
        if folder.is_encoder_decoder() {
            let (own, _) = read_parts(&folder, Loading::OnDemand)?;
            // Files that do not belong together would otherwise show only after all the work.
            own.split(own.joined()).with_kind(ErrorKind::InvalidModel)?;
            parts = Some(Arc::new(own));
        }
        Ok(Self::Folder(Arc::new(companions), parts))
    }

    /// Returns the files of an encoder and its decoders, each with the path that it came from, if
    /// the model joins such.
    pub fn parts(&self, model: &Model) -> Result<Option<Vec<Part>>> {
        let Self::Folder(_, Some(joined)) = self else {
            return Ok(None);
        };
        let mut parts = joined.split(model).with_kind(ErrorKind::InvalidModel)?;
        for (_, part) in &mut parts {
            qat_quantize::move_weights_inside(&mut part.graph);
        }
        Ok(Some(parts))
    }

    /// Returns the bytes that a model's files take, if the first of them has this path.
    pub fn size_of(&self, model: &Model, path: &Path) -> Result<u64> {
        match self.parts(model)? {
            Some(parts) => parts
                .iter()
                .map(|(name, part)| file_size(part, name.as_ref()))
                .sum(),
            None => file_size(model, path),
        }
    }

    /// Returns the destination for the path that the user named.
    pub fn at(&self, out: &Path) -> Result<Destination> {
        let Self::Folder(companions, _) = self else {
            return Ok(Destination {
                packaging: Self::File,
                path: out.to_owned(),
                model_file: out.to_owned(),
            });
        };
        ensure!(
            out.is_dir() || out.extension().is_none_or(|extension| extension != "onnx"),
            ErrorKind::InvalidOption.error(format!(
                "cannot write {}: the model is a folder, so the result is one too; name a \
                 folder, or give the model's .onnx file to get a file",
                out.display()
            ))
        );
        // Other paths are made from this one's name, which `.` and `..` lack.
        let path = match out.file_name() {
            Some(name) => out.with_file_name(name),
            None => {
                (out.canonicalize()).with_context(|| format!("cannot write {}", out.display()))?
            }
        };
        Ok(Destination {
            packaging: self.clone(),
            model_file: path.join(companions.first_model()),
            path,
        })
    }
}

/// The file or the folder that a job writes.
pub struct Destination {
    packaging: Packaging,
    path: PathBuf,
    model_file: PathBuf,
}

impl Destination {
    /// Returns the file or the folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the form in which the model is written.
    pub fn packaging(&self) -> &Packaging {
        &self.packaging
    }

    /// Returns the bytes that a model's files would take here.
    pub fn size_of(&self, model: &Model) -> Result<u64> {
        self.packaging.size_of(model, &self.model_file)
    }

    /// Returns the path of the ONNX file, or of the first.
    pub fn model_file(&self) -> &Path {
        &self.model_file
    }

    /// Returns a path at which a file can be started now, to try the disk.
    pub fn trial_file(&self) -> PathBuf {
        match self.packaging {
            Packaging::File => self.path.clone(),
            Packaging::Folder(..) => Companions::trial_file(&self.path),
        }
    }

    /// Returns every path that it takes.
    pub fn paths(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.path.clone()];
        if let Packaging::Folder(companions, _) = &self.packaging {
            paths.extend(companions.names().map(|name| self.path.join(name)));
        }
        paths
    }

    /// Whether a file lies in a folder that [`Self::write`] has yet to make.
    pub fn will_hold(&self, file: &Path) -> bool {
        let absolute = |path: &Path| std::path::absolute(path).ok();
        matches!(self.packaging, Packaging::Folder(..))
            && !self.path.exists()
            && file.parent().and_then(absolute) == absolute(&self.path)
    }

    /// Finds what would stop the model from being written, or would replace one of `inputs`.
    pub fn check(&self, inputs: &[PathBuf]) -> Result<()> {
        ensure_not_input(&self.model_file, inputs)?;
        let Packaging::Folder(companions, _) = &self.packaging else {
            return Staging::default().create(&self.path).map(drop);
        };
        for path in self.paths() {
            for input in inputs {
                qat_store::ensure_distinct(&path, input)?;
            }
        }
        companions.ensure_writable(&self.path)
    }

    /// Writes the model, with all that goes with it or not at all.
    pub fn write(&self, model: &Model) -> Result<()> {
        match &self.packaging {
            Packaging::File => qat_store::write_model(&self.path, model),
            Packaging::Folder(companions, _) => {
                let models = match self.packaging.parts(model)? {
                    Some(parts) => parts.into_iter().map(|(_, part)| part).collect(),
                    None => vec![model.clone()],
                };
                companions.write(&self.path, &models)
            }
        }
    }
}
