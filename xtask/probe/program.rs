//! Calls a StableHLO program as `xtask/peers/jax_program.py` does, on the same arguments.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use meshloom_backend_cpu::Cpu;
use meshloom_ir::Literal;
use meshloom_runtime::{Array, Computation, Runtime, Settings};
use serde_json::json;

use crate::repeat;

pub(crate) fn run(path: &Path, steps: usize) -> Result<()> {
    let name = path.display().to_string();
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
    let runtime = Runtime::with_client(Box::new(Cpu::new()), Settings::from_env()?)?;

    let start = Instant::now();
    let module = meshloom_stablehlo::read(&text, &name)?;
    ensure!(module.mesh.is_none(), "{name} is sharded, but programs are timed on one device");
    let types = module.graph.types(module.graph.inputs());
    let executable = runtime.compile(Computation::new(module.graph, runtime.mesh("x=1")?))?;
    let compile_seconds = start.elapsed().as_secs_f64();

    let mut arguments = Vec::new();
    for (seed, (ty, placement)) in types.into_iter().zip(executable.input_placements()).enumerate()
    {
        ensure!(ty.dtype.is_float(), "{name} takes {ty}, but only floats can be made up");
        let data = Literal::from_fn(ty, |index| uniform(seed as u64, index as u64));
        arguments.push(Array::from_literal(&runtime, &data, placement)?);
    }
    let call = || -> Result<Vec<Array>> {
        let outputs = runtime.run(&executable, arguments.clone())?;
        for output in &outputs {
            output.wait()?;
        }
        Ok(outputs)
    };

    let mut checksum = 0.0;
    for output in call()? {
        checksum += weighted_sum(&output.to_literal()?);
    }
    repeat(steps, Some(checksum), || call().map(|_| 1.0))?;
    println!("{}", json!({ "compile_seconds": compile_seconds }));
    Ok(())
}

/// Output `index` of SplitMix64, as a uniform value with mean 0 and variance 1.
fn uniform(seed: u64, index: u64) -> f32 {
    let mut z = seed.wrapping_add((index + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    let unit = ((z ^ (z >> 31)) >> 40) as f64 / f64::from(1 << 24);
    ((2.0 * unit - 1.0) * 3_f64.sqrt()) as f32
}

/// The sum of the finite elements' magnitudes, with weights that repeat from 1 to 7, so that it
/// also changes with their order.
fn weighted_sum(output: &Literal) -> f64 {
    let mut sum = 0.0;
    for (index, value) in output.to_f64s().into_iter().enumerate() {
        if value.is_finite() {
            sum += value.abs() * (1 + index % 7) as f64;
        }
    }
    sum
}
