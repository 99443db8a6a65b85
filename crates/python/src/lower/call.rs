//! One call of an op, and its arguments by name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use meshloom::ir::{Literal, Scalar};
use meshloom::{DType, Key, Tensor};

use super::{Operator, Outputs};
use crate::error::{Error, Result};
use crate::storage::Operand;

/// A value that PyTorch passes. Element types and memory formats come as their names.
#[derive(Clone)]
pub(crate) enum Argument<T> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Self>),
    Tensor(T),
}

impl<T> Argument<T> {
    pub(crate) fn try_map<U>(
        &self,
        change: &mut impl FnMut(&T) -> Result<U>,
    ) -> Result<Argument<U>> {
        Ok(match self {
            Self::None => Argument::None,
            Self::Bool(flag) => Argument::Bool(*flag),
            Self::Int(number) => Argument::Int(*number),
            Self::Float(number) => Argument::Float(*number),
            Self::Text(text) => Argument::Text(text.clone()),
            Self::List(items) => Argument::List(
                items.iter().map(|item| item.try_map(change)).collect::<Result<_>>()?,
            ),
            Self::Tensor(tensor) => Argument::Tensor(change(tensor)?),
        })
    }

    pub(crate) fn collect_tensors<'a>(&'a self, tensors: &mut Vec<&'a T>) {
        match self {
            Self::Tensor(tensor) => tensors.push(tensor),
            Self::List(items) => {
                for item in items {
                    item.collect_tensors(tensors);
                }
            }
            _ => {}
        }
    }

    pub(super) fn number(&self) -> Option<Scalar> {
        match *self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number.into()),
            Self::Float(number) => Some(number.into()),
            _ => None,
        }
    }
}

/// Where an op's random numbers come from.
#[derive(Clone)]
pub(crate) enum Randomness {
    Seed(u64),
    /// In a capture, the op's number picks one of the keys that derive from the capture's.
    Derived {
        key: Key,
        index: u32,
    },
}

/// The numbers that one call of Python has made inputs of the program. An optimizer's `_foreach` op
/// thereby has one input for a rate, and not one for each parameter.
#[derive(Clone, Default)]
pub(crate) struct Scalars(Arc<Mutex<HashMap<(DType, u64), Tensor>>>);

impl Scalars {
    pub(super) fn input(&self, dtype: DType, number: f64) -> Tensor {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Literal::scalar(dtype, number).into();
        known.entry((dtype, number.to_bits())).or_insert_with(new).clone()
    }
}

#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) operator: Operator,
    pub(crate) arguments: Vec<Argument<Operand>>,
    /// What `torch.get_default_dtype` gives.
    pub(crate) default_dtype: DType,
    pub(crate) randomness: Randomness,
    /// Whether the op is an optimizer's, whose numbers change from step to step.
    pub(crate) is_updating: bool,
    /// In a capture there are none: all numbers are constants.
    pub(crate) scalars: Option<Scalars>,
}

impl Call {
    /// Records the op.
    pub(crate) fn lower(&self) -> Outputs {
        let outputs = (self.operator.lowering)(self)?;
        for output in &outputs {
            output.base.value.check()?;
        }
        Ok(outputs)
    }

    /// The same call on other tensors.
    pub(crate) fn with_operands(
        &self,
        change: &mut impl FnMut(&Operand) -> Result<Operand>,
    ) -> Result<Self> {
        let arguments = self.arguments.iter().map(|argument| argument.try_map(change));
        Ok(Self { arguments: arguments.collect::<Result<_>>()?, ..self.clone() })
    }

    pub(super) fn name(&self) -> &str {
        &self.operator.name
    }

    pub(crate) fn key(&self) -> Key {
        match &self.randomness {
            Randomness::Seed(seed) => Key::new(*seed),
            Randomness::Derived { key, index } => key.fold_in(*index),
        }
    }

    /// An argument that this overload lacks counts as `None`.
    pub(super) fn get(&self, name: &str) -> &Argument<Operand> {
        let place = self.operator.argument_names.iter().position(|known| known == name);
        place.and_then(|place| self.arguments.get(place)).unwrap_or(&Argument::None)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !matches!(self.get(name), Argument::None)
    }

    fn unexpected(&self, name: &str) -> Error {
        format!("`{}` has no lowering for this `{name}`", self.name()).into()
    }

    /// Fails unless `condition` holds of the argument `name`.
    pub(super) fn require(&self, name: &str, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self.unexpected(name)) }
    }

    pub(super) fn operand(&self, name: &str) -> Result<&Operand> {
        match self.get(name) {
            Argument::Tensor(operand) => Ok(operand),
            _ => Err(self.unexpected(name)),
        }
    }

    pub(crate) fn operands(&self, name: &str) -> Result<Vec<&Operand>> {
        let mut operands = Vec::new();
        self.require(name, matches!(self.get(name), Argument::List(_)))?;
        self.get(name).collect_tensors(&mut operands);
        Ok(operands)
    }

    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        self.operand(name)?.read()
    }

    pub(super) fn optional_tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.has(name).then(|| self.tensor(name)).transpose()
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        matches!(self.get(name), Argument::Bool(true))
    }

    pub(super) fn number(&self, name: &str) -> Result<Scalar> {
        self.get(name).number().ok_or_else(|| self.unexpected(name))
    }

    pub(super) fn float_or(&self, name: &str, default: f64) -> Result<f64> {
        if self.has(name) { Ok(self.number(name)?.float()) } else { Ok(default) }
    }

    pub(super) fn int(&self, name: &str) -> Result<i64> {
        match self.get(name) {
            Argument::Int(number) => Ok(*number),
            _ => Err(self.unexpected(name)),
        }
    }

    /// A list of integers. One integer is a list of one, and `None` is an empty one.
    pub(super) fn ints(&self, name: &str) -> Result<Vec<i64>> {
        let int = |item: &Argument<Operand>| match item {
            Argument::Int(number) => Ok(*number),
            _ => Err(self.unexpected(name)),
        };
        match self.get(name) {
            Argument::None => Ok(Vec::new()),
            Argument::List(items) => items.iter().map(int).collect(),
            single => Ok(vec![int(single)?]),
        }
    }

    pub(super) fn sizes(&self, name: &str) -> Result<Vec<usize>> {
        let size = |number| usize::try_from(number).map_err(|_| self.unexpected(name));
        self.ints(name)?.into_iter().map(size).collect()
    }

    /// Dimensions of a tensor of `rank`, counted from the start. As in PyTorch, a scalar counts as
    /// having one.
    pub(super) fn dims(&self, name: &str, rank: usize) -> Result<Vec<usize>> {
        let rank = rank.max(1) as i64;
        let mut dims = Vec::new();
        for dim in self.ints(name)? {
            self.require(name, (-rank..rank).contains(&dim))?;
            dims.push(dim.rem_euclid(rank) as usize);
        }
        Ok(dims)
    }

    pub(super) fn dim(&self, name: &str, rank: usize) -> Result<usize> {
        self.dims(name, rank)?.pop().ok_or_else(|| self.unexpected(name))
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        match self.get(name) {
            Argument::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The argument `dtype`, if it is given.
    pub(super) fn dtype_or(&self, default: DType) -> Result<DType> {
        self.text("dtype").map_or(Ok(default), parse_dtype)
    }

    /// The order of a result's dimensions in memory, as `memory_format` asks or else as `preserved`.
    pub(super) fn memory_order(&self, preserved: Vec<usize>) -> Vec<usize> {
        let rank = preserved.len();
        match self.text("memory_format") {
            Some("contiguous_format") => (0..rank).collect(),
            Some("channels_last" | "channels_last_3d") if rank > 2 => {
                [0].into_iter().chain(2..rank).chain([1]).collect()
            }
            _ => preserved,
        }
    }
}

const DTYPE_NAMES: [(DType, &str); 13] = [
    (DType::F32, "float32"),
    (DType::I64, "int64"),
    (DType::Bool, "bool"),
    (DType::BF16, "bfloat16"),
    (DType::F16, "float16"),
    (DType::F64, "float64"),
    (DType::I32, "int32"),
    (DType::I16, "int16"),
    (DType::I8, "int8"),
    (DType::U8, "uint8"),
    (DType::U16, "uint16"),
    (DType::U32, "uint32"),
    (DType::U64, "uint64"),
];

/// The element type of which PyTorch has this name.
pub(crate) fn parse_dtype(name: &str) -> Result<DType> {
    let found = DTYPE_NAMES.iter().find(|(_, known)| *known == name);
    Ok(found.ok_or_else(|| format!("the device has no element type `torch.{name}`"))?.0)
}

pub(crate) fn dtype_name(dtype: DType) -> &'static str {
    let found = DTYPE_NAMES.iter().find(|(known, _)| *known == dtype);
    found.expect("every element type is listed").1
}
