//! Microseconds for one cached, blocking call with 1 and with 200 tiny arguments on two devices.
//!
//! `cargo run --release -p meshloom --example dispatch`

use std::time::Instant;

use meshloom::Result;
use meshloom::prelude::*;

const ROUNDS: usize = 5;
const CALLS: usize = 500;

fn main() -> Result<()> {
    let mesh = Runtime::current()?.mesh("x=2")?;
    let (one, many) = (microseconds(&mesh, 1)?, microseconds(&mesh, 200)?);
    let times = format!(r#"{{"1": {one:.1}, "200": {many:.1}}}"#);
    println!(
        r#"{{"peer": "meshloom", "model": "dispatch", "layout": "dp", "blocking_microseconds": {times}}}"#
    );
    Ok(())
}

/// Each call adds one to every donated `f32[8]` argument, and feeds the next call.
fn microseconds(mesh: &Mesh, arguments: usize) -> Result<f64> {
    let add_one = compile_mut(|arrays: &mut Vec<Tensor>, (): &()| *arrays = arrays.map(|x| x + 1));
    let mut arrays: Vec<_> =
        (0..arguments).map(|_| Tensor::zeros([8]).mark_sharding(mesh, spec!["x"])).collect();
    add_one.call(&mut arrays, &())?;
    let mut rounds = [0.0; ROUNDS];
    for round in &mut rounds {
        let start = Instant::now();
        for _ in 0..CALLS {
            add_one.call(&mut arrays, &())?;
            arrays[arguments - 1].wait()?;
        }
        *round = start.elapsed().as_secs_f64() * 1e6 / CALLS as f64;
    }
    for array in &arrays {
        assert_eq!(array.to_vec::<f32>()?, [(1 + ROUNDS * CALLS) as f32; 8]);
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}
