//! Writing a folder that Hugging Face's libraries load.

use std::fs;
use std::path::Path;

use meshloom_checkpoint::TensorWriter;
use meshloom_ir::{Literal, Type};
use meshloom_runtime::Runtime;
use meshloom_tensor::{Tensor, Tree};

use crate::{Config, LanguageModel, Repo, Result, Tokenizer};

const COMPANIONS: [&str; 4] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
];

impl LanguageModel {
    /// Writes the weights in `f32` under their original names, `config`, and the tokenizer of
    /// `origin`, or without one [`Tokenizer::bytes`].
    ///
    /// One tensor at a time is gathered. All processes must call this, and the first one writes.
    pub fn export(&self, config: &Config, origin: Option<&Repo>, folder: &Path) -> Result<()> {
        self.eval()?;
        let mut fused = Vec::<(String, Vec<&Tensor>)>::new();
        for (path, tensor) in self.named_tensors() {
            let name = self.stored(&path).name;
            match fused.iter_mut().rfind(|(earlier, _)| *earlier == name) {
                Some((_, parts)) => parts.push(tensor),
                None => fused.push((name, vec![tensor])),
            }
        }
        if Runtime::current().map_err(meshloom_tensor::Error::from)?.client().process() != 0 {
            return fused.iter().try_for_each(|(_, parts)| join(parts).map(drop));
        }

        fs::create_dir_all(folder).map_err(|error| failed(folder, error))?;
        // The folder may be the very one that deferred weights are still read from.
        let (draft, path) =
            (folder.join("model.safetensors.draft"), folder.join("model.safetensors"));
        let header = fused.iter().map(|(name, parts)| (name.clone(), joined_type(parts))).collect();
        let mut writer = TensorWriter::create(&draft, header)?;
        fused
            .iter()
            .try_for_each(|(_, parts)| Ok::<_, crate::Error>(writer.write(&join(parts)?)?))?;
        writer.finish()?;
        fs::rename(draft, &path).map_err(|error| failed(&path, error))?;

        let write = |name: &str, bytes: &[u8]| {
            fs::write(folder.join(name), bytes).map_err(|e| failed(&folder.join(name), e))
        };
        let mut config = config.clone();
        for key in ["dtype", "torch_dtype"] {
            config.set(key, "float32");
        }
        write("config.json", config.to_json().as_bytes())?;
        let Some(origin) = origin else {
            write("tokenizer_config.json", br#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#)?;
            return write("tokenizer.json", Tokenizer::bytes_json().as_bytes());
        };
        for name in COMPANIONS {
            // Only the tokenizer is worth failing for when the Hub is out of reach.
            let found = origin
                .find(name)
                .or_else(|error| if name == COMPANIONS[0] { Err(error) } else { Ok(None) })?;
            if let Some(path) = found {
                write(name, &fs::read(&path).map_err(|error| crate::Error::file(&path, error))?)?;
            }
        }
        Ok(())
    }
}

fn joined_type(parts: &[&Tensor]) -> Type {
    let mut ty = parts[0].ty().clone();
    ty.shape.last_mut().into_iter().for_each(|size| *size *= parts.len());
    ty
}

/// Equal parts, side by side along the last dimension.
fn join(parts: &[&Tensor]) -> Result<Literal> {
    if let [only] = parts {
        return Ok(only.gather()?);
    }
    let (mut joined, row) =
        (Literal::zeros(joined_type(parts)), parts[0].dim(-1) * parts[0].dtype().bytes());
    for (index, part) in parts.iter().enumerate() {
        let slots = joined.bytes_mut().chunks_exact_mut(row).skip(index).step_by(parts.len());
        slots
            .zip(part.gather()?.bytes().chunks_exact(row))
            .for_each(|(slot, own)| slot.copy_from_slice(own));
    }
    Ok(joined)
}

fn failed(path: &Path, error: std::io::Error) -> crate::Error {
    meshloom_checkpoint::Error::Write { path: path.into(), cause: error.to_string() }.into()
}
