//! Slices, lookups and updates across the borders of shards.

use meshloom::nn::Embedding;
use meshloom::prelude::*;

use crate::support::*;

#[test]
fn an_idle_axis_does_not_multiply_a_concatenation() {
    let mesh = start("d=2,m=3");
    let fives = |n| Tensor::full(DType::F32, [n], 5).mark_sharding(&mesh, spec!["d"]);
    assert_values(&Tensor::concat(&[fives(2), fives(6)], 0), [5; 8]);
}

#[test]
fn shifts_and_strides_reach_the_right_rows() {
    let mesh = start("x=4");
    let shift = compile(|x: &Tensor| x.slice(0, 1..8).pad(0, 0, 1, 99));
    assert_values(
        &shift.call(&iota([8]).mark_sharding(&mesh, spec!["x"])).unwrap(),
        [1, 2, 3, 4, 5, 6, 7, 99],
    );
    let clear = compile(|x: &Tensor| x.put(0, &(Tensor::arange(2) * 2), &Tensor::zeros([])).sum(1));
    for width in [2, 4096] {
        let ones = Tensor::ones([4, width]).mark_sharding(&mesh, spec!["x", _]);
        assert_values(&clear.call(&ones).unwrap(), [0, width as u32, 0, width as u32]);
    }
}

#[test]
fn argmax_gives_the_first_global_index() {
    let mesh = start("x=2");
    assert_values(&floats([1, 2, 7, 0, 9, 3]).mark_sharding(&mesh, spec!["x"]).argmax(0), [4]);
    assert_values(&floats([1, 9, 0, 9, 2, 3]).mark_sharding(&mesh, spec!["x"]).argmax(0), [1]);
}

fn table(mesh: &Mesh, padding_row: Option<usize>) -> Embedding {
    let mut table = Embedding::new(&mut Rng::new(0), 8, 2, 1.0);
    table.weight = iota([8, 2]).mark_sharding(mesh, spec!["t", _]);
    table.padding_row = padding_row;
    table
}

#[test]
fn the_padding_row_is_a_global_index() {
    let mesh = start("t=2");
    for (row, expected) in [(1, [0, 0, 1, 0, 0, 2, 0, 0]), (6, [0, 1, 1, 0, 0, 2, 0, 0])] {
        let (_, gradient) = value_and_grad(&table(&mesh, Some(row)), |table| {
            table.forward(&ints([1, 5, 5, 2])).sum(..)
        });
        assert_values(&gradient.weight.mean(1), expected);
    }
}

#[test]
fn ids_split_like_the_table_reach_only_their_rows() {
    let mesh = start("t=2");
    let table = table(&mesh, None);
    let ids = ints([0, 5, 2, 7]).mark_sharding(&mesh, spec!["t"]);
    let gradient = |table: &Embedding, ids: &Tensor| {
        value_and_grad(table, |table| table.forward(ids).sum(..)).1.weight
    };
    assert_eq!(values(&gradient(&table, &ids).sum(1)), [2., 0., 2., 0., 0., 2., 0., 2.]);
    let accumulate = compile(move |(table, ids): &(Embedding, Tensor)| {
        scan(&table.weight.zeros_like(), &Tensor::stack(&[ids, ids], 0), |total, ids| {
            (total + gradient(table, ids), ())
        })
        .0
    });
    assert_eq!(
        values(&accumulate.call(&(table, ids)).unwrap().sum(1)),
        [4., 0., 4., 0., 0., 4., 0., 4.]
    );
}

#[test]
fn a_small_update_never_gathers_its_array() {
    let mut array = Tensor::zeros([4096, 256]).mark_sharding(&start("x=4"), spec!["x", _]);
    let write = compile_mut(|array: &mut Tensor, rows: &Tensor| {
        *array = array.put(0, rows, &Tensor::ones([]))
    });
    let rows = ints([0, 1023, 1024, 4095]);
    assert_eq!(
        largest_tensor_bytes(&per_device(&write.computation(&array, &rows).unwrap())),
        1024 * 256 * 4
    );
    write.call(&mut array, &rows).unwrap();
    assert_eq!(array.placement().unwrap().spec(), spec!["x", _]);
    assert_values(&array.sum(..), [1024]);
    assert_values(&array.take(0, &rows).mean(1), [1; 4]);
}
