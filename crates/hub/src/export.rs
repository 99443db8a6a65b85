//! Writing a folder that Hugging Face's libraries load.

use std::io;
use std::path::{Path, PathBuf};

use meshloom_checkpoint::{FolderLock, TensorWriter, check_finite};
use meshloom_ir::{Literal, Type};
use meshloom_runtime::Runtime;
use meshloom_tensor::{Tensor, Tree};

use crate::files::{self, Files, WEIGHTS};
use crate::replace::{self, CONFIG, Replacement};
use crate::{Config, Error, Repo, Result, Stored};

/// A folder that is ready to take a model. Prepare it before training, so that nothing which can be
/// known then fails after the last step.
///
/// All processes must make the same calls. The first one writes, and they fail together.
#[derive(Debug)]
pub struct Export {
    folder: PathBuf,
    /// Only the first process has it.
    writer: Option<Writer>,
}

#[derive(Debug)]
struct Writer {
    _lock: FolderLock,
    /// All but the weights.
    files: Files,
}

/// A tensor of the file, which is one or more of the model's side by side.
struct Fused<'a> {
    name: String,
    parts: Vec<&'a Tensor>,
}

impl Export {
    /// Makes and locks `folder`, and warns if it has a model. Fetches the tokenizer and the chat
    /// templates of `origin`; without one the tokens are the 256 bytes.
    pub fn prepare(config: &Config, origin: Option<&Repo>, folder: &Path) -> Result<Self> {
        let runtime = Runtime::current()?;
        let is_first = runtime.client().process() == 0;
        let writer = is_first.then(|| Writer::new(config, origin, folder)).transpose();
        let writer = runtime.fail_together("preparing the export", writer, Error::is_failure)?;
        Ok(Self { folder: folder.into(), writer })
    }

    /// Writes the weights under the names that `stored` gives for their paths, gathering one tensor
    /// at a time. The parts of a fused tensor are joined in the model's order.
    ///
    /// A model in the folder is replaced whole or not at all, and other files stay. Weights that
    /// are not finite are an error.
    pub fn write(&self, model: &impl Tree, stored: impl Fn(&str) -> Stored) -> Result<()> {
        model.eval()?;
        let runtime = Runtime::current()?;
        let tensors = fuse(model, stored);
        for Fused { name, parts } in &tensors {
            let are_alike = parts.iter().all(|part| part.ty() == parts[0].ty());
            if parts.len() > 1 && (!are_alike || parts[0].rank() == 0 || parts[0].ty().bytes() == 0)
            {
                return Err(Error::file(
                    &self.folder,
                    format!("the parts of `{name}` cannot be joined"),
                ));
            }
        }
        // The first process takes part in every gather, also once its disk has failed.
        let mut draft = self.writer.as_ref().map(|writer| self.begin(writer, &tensors)).transpose();
        for Fused { name, parts } in &tensors {
            let data = join(parts)?;
            check_finite(&data, name, &self.folder.join(WEIGHTS))?;
            if let Ok(Some(Draft { weights, .. })) = &mut draft
                && let Err(error) = weights.write(&data)
            {
                draft = Err(error.into());
            }
        }
        let written = draft.and_then(|draft| draft.map_or(Ok(()), |draft| self.commit(draft)));
        runtime.fail_together("exporting", written, Error::is_failure)
    }

    fn begin(&self, writer: &Writer, tensors: &[Fused<'_>]) -> Result<Draft> {
        let replacement =
            Replacement::begin(&self.folder).map_err(|error| failed(&self.folder, error))?;
        for (name, contents) in &writer.files {
            let added = replacement.add(name, contents);
            added.map_err(|error| failed(&self.folder.join(name), error))?;
        }
        let header = tensors.iter().map(|fused| (fused.name.clone(), joined_type(&fused.parts)));
        let weights = TensorWriter::create(&replacement.path(WEIGHTS), header.collect())?;
        Ok(Draft { weights, replacement })
    }

    fn commit(&self, draft: Draft) -> Result<()> {
        draft.weights.finish()?;
        let old_files = files::of_model(&self.folder)?;
        draft.replacement.commit(&old_files).map_err(|error| failed(&self.folder, error))
    }
}

/// An export that lacks only the data of its weights.
struct Draft {
    weights: TensorWriter,
    replacement: Replacement,
}

impl Writer {
    fn new(config: &Config, origin: Option<&Repo>, folder: &Path) -> Result<Self> {
        let lock = FolderLock::acquire(folder)?;
        replace::recover(folder).map_err(|error| failed(folder, error))?;

        let mut files = files::companions(origin)?;
        let mut config = config.clone();
        for key in ["dtype", "torch_dtype"] {
            config.set(key, "float32");
        }
        files.insert(CONFIG.into(), config.to_json().into());

        let old_files = files::of_model(folder)?;
        if !old_files.is_empty() {
            tracing::warn!(
                "the export replaces the model in {}: {}",
                folder.display(),
                old_files.join(", ")
            );
        }
        Ok(Self { _lock: lock, files })
    }
}

fn fuse(model: &impl Tree, stored: impl Fn(&str) -> Stored) -> Vec<Fused<'_>> {
    let mut tensors = Vec::<Fused<'_>>::new();
    for (path, tensor) in model.named_tensors() {
        let name = stored(&path).name;
        match tensors.iter_mut().rfind(|earlier| earlier.name == name) {
            Some(earlier) => earlier.parts.push(tensor),
            None => tensors.push(Fused { name, parts: vec![tensor] }),
        }
    }
    tensors
}

fn joined_type(parts: &[&Tensor]) -> Type {
    let mut ty = parts[0].ty().clone();
    if let Some(width) = ty.shape.last_mut() {
        *width *= parts.len();
    }
    ty
}

/// Equal parts, side by side along the last dimension.
fn join(parts: &[&Tensor]) -> Result<Literal> {
    if let [only] = parts {
        return Ok(only.gather()?);
    }
    let mut joined = Literal::zeros(joined_type(parts));
    let row_bytes = parts[0].dim(-1) * parts[0].dtype().bytes();
    for (index, part) in parts.iter().enumerate() {
        let data = part.gather()?;
        let slots = joined.bytes_mut().chunks_exact_mut(row_bytes).skip(index).step_by(parts.len());
        for (slot, row) in slots.zip(data.bytes().chunks_exact(row_bytes)) {
            slot.copy_from_slice(row);
        }
    }
    Ok(joined)
}

fn failed(path: &Path, error: io::Error) -> Error {
    meshloom_checkpoint::Error::Write { path: path.into(), cause: error.to_string() }.into()
}
