//! Translates the bodies of the elementwise functions to CUDA C++.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Function, Real, ScalarFunction};

/// Returns `namespace fn`, which defines `double name(double, double)` for every function.
pub fn generate_cuda_functions() -> String {
    let definitions: String = Function::ALL.iter().copied().map(generate_definition).collect();
    format!("namespace fn {{\n{definitions}}}  // namespace fn\n")
}

fn generate_definition(function: Function) -> String {
    // The first two variables are the parameters, so they have no initializer.
    let initializers = RefCell::new(vec![String::new(); 2]);
    let result = function.visit([0, 1].map(|id| Variable { initializers: &initializers, id }));
    let statements: String = (initializers.borrow().iter().enumerate().skip(2))
        .map(|(id, initializer)| format!("const auto v{id} = {initializer}; "))
        .collect();
    let name = function.name();
    format!("INLINE double {name}(double v0, double v1) {{ {statements}return {result}; }}\n")
}

/// A C++ variable. Arithmetic on it declares another one.
#[derive(Clone, Copy)]
struct Variable<'a> {
    initializers: &'a RefCell<Vec<String>>,
    id: usize,
}

impl std::fmt::Display for Variable<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "v{}", self.id)
    }
}

impl Variable<'_> {
    fn declare_variable(self, initializer: String) -> Self {
        let mut initializers = self.initializers.borrow_mut();
        initializers.push(initializer);
        Self { id: initializers.len() - 1, ..self }
    }

    /// Applies `operation`, an operator and its right operand, to the unsigned bit pattern.
    fn map_bits(self, operation: String) -> Self {
        self.declare_variable(format!(
            "__longlong_as_double(u64(__double_as_longlong({self})) {operation})"
        ))
    }
}

macro_rules! impl_binary_operators {
    ($($trait:ident $method:ident $symbol:literal),*) => {$(
        impl $trait for Variable<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.declare_variable(format!("{self} {} {other}", $symbol))
            }
        }
    )*};
}
impl_binary_operators!(Add add "+", Sub sub "-", Mul mul "*", Div div "/");

impl Neg for Variable<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.declare_variable(format!("-{self}"))
    }
}

impl Real for Variable<'_> {
    type Mask = Self;

    fn call_builtin(name: &str, args: &[Self]) -> Option<Self> {
        let arguments: Vec<String> = args.iter().map(Self::to_string).collect();
        Some(args[0].declare_variable(format!("::{name}({})", arguments.join(", "))))
    }

    fn splat(self, value: f64) -> Self {
        self.declare_variable(if value.is_finite() {
            format!("{value:?}")
        } else {
            format!("__longlong_as_double({:#x}ULL)", value.to_bits())
        })
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.declare_variable(format!("::fma({self}, {factor}, {addend})"))
    }

    fn sqrt(self) -> Self {
        self.declare_variable(format!("::sqrt({self})"))
    }

    fn abs(self) -> Self {
        self.declare_variable(format!("::fabs({self})"))
    }

    fn less_than(self, other: Self) -> Self {
        self.declare_variable(format!("{self} < {other}"))
    }

    fn equals(self, other: Self) -> Self {
        self.declare_variable(format!("{self} == {other}"))
    }

    fn select(mask: Self, if_true: Self, if_false: Self) -> Self {
        mask.declare_variable(format!("{mask} ? {if_true} : {if_false}"))
    }

    fn map_lanes(self, _: Self, _: ScalarFunction) -> Self {
        unreachable!("a function with a host fallback must use `call_builtin` first")
    }

    fn add_bits(self, bits: u64) -> Self {
        self.map_bits(format!("+ {bits:#x}ULL"))
    }

    fn shift_left(self, bit_count: u32) -> Self {
        self.map_bits(format!("<< {bit_count}"))
    }

    fn shift_right(self, bit_count: u32) -> Self {
        self.map_bits(format!(">> {bit_count}"))
    }
}
