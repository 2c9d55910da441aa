//! The table of elementwise functions. The interpreters, the JIT and CUDA share each body.

mod cuda;
mod exponential;
mod real;
#[cfg(test)]
mod tests;
mod trigonometric;

pub use cuda::generate_cuda_functions;
use exponential::{erf, exp, exp_neg_abs, expm1, log, log1p, log1p_unit_interval, pow, tanh};
pub use real::{NativeVector, Real, ScalarFunction};
use trigonometric::{arctan, cos, sin};

/// How the polynomial degree of a function's result follows from the degrees of its arguments.
#[derive(Clone, Copy)]
enum DegreeRule {
    Linear,
    Product,
    Quotient,
    Nonpolynomial,
}

macro_rules! define_functions {
    ($($variant:ident $name:literal $arity:literal $cost:literal $rule:ident |$a:ident, $b:tt| $body:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Function { $($variant),* }

        impl Function {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub fn arity(self) -> usize {
                match self { $(Self::$variant => $arity),* }
            }

            /// The approximate instruction count for one vector.
            pub fn cost(self) -> usize {
                match self { $(Self::$variant => $cost),* }
            }

            fn degree_rule(self) -> DegreeRule {
                match self { $(Self::$variant => DegreeRule::$rule),* }
            }

            /// Passes this function to `visitor` as a distinct closure type, so loops inline it.
            #[inline(always)]
            pub fn visit<R: Real, W: FunctionVisitor<R>>(self, visitor: W) -> W::Output {
                match self {
                    $(Self::$variant => visitor.call(#[inline(always)] |$a: R, $b: R| $body)),*
                }
            }
        }
    };
}

/// Receives the monomorphized body of a [`Function`]. Unary functions ignore the second argument.
pub trait FunctionVisitor<R> {
    type Output;
    fn call(self, function: impl Fn(R, R) -> R) -> Self::Output;
}

impl<R> FunctionVisitor<R> for [R; 2] {
    type Output = R;

    fn call(self, function: impl Fn(R, R) -> R) -> R {
        let [a, b] = self;
        function(a, b)
    }
}

// Columns: variant, name in programs, arity, cost, degree rule, body.
define_functions! {
    Broadcast "repeat" 1 2 Linear |a, _| a,
    Add "add" 2 2 Linear |a, b| a + b,
    Sub "sub" 2 2 Linear |a, b| a - b,
    Mul "mul" 2 2 Product |a, b| a * b,
    Div "div" 2 2 Quotient |a, b| a / b,
    Pow "pow" 2 30 Nonpolynomial |a, b| pow(a, b),
    Max "max" 2 2 Nonpolynomial |a, b| propagate_nan(b, R::select(a.less_than(b), b, a)),
    Min "min" 2 2 Nonpolynomial |a, b| propagate_nan(b, R::select(b.less_than(a), b, a)),
    Square "square" 1 2 Product |a, _| a * a,
    Sqrt "sqrt" 1 2 Nonpolynomial |a, _| a.sqrt(),
    Exp "exp" 1 30 Nonpolynomial |a, _| exp(a),
    Log "log" 1 30 Nonpolynomial |a, _| log(a),
    Log1p "log1p" 1 30 Nonpolynomial |a, _| log1p(a),
    Tanh "tanh" 1 30 Nonpolynomial |a, _| tanh(a),
    Expm1 "expm1" 1 30 Nonpolynomial |a, _| expm1(a),
    Erf "erf" 1 60 Nonpolynomial |a, _| erf(a),
    Sin "sin" 1 30 Nonpolynomial |a, _| sin(a),
    Cos "cos" 1 30 Nonpolynomial |a, _| cos(a),
    Arctan "arctan" 1 30 Nonpolynomial |a, _| arctan(a),
    Abs "abs" 1 2 Nonpolynomial |a, _| a.abs(),
    ExpNegAbs "exp_neg_abs" 1 30 Nonpolynomial |a, _| exp_neg_abs(a),
    Softplus "softplus" 2 30 Nonpolynomial |a, exp_neg_abs_a| R::select(a.splat(0.0).less_than(a), a, a.splat(0.0)) + log1p_unit_interval(exp_neg_abs_a),
    Sigmoid "sigmoid" 2 2 Nonpolynomial |a, exp_neg_abs_a| R::select(a.splat(0.0).less_than(a), a.splat(1.0), exp_neg_abs_a) / (a.splat(1.0) + exp_neg_abs_a),
    Huber "huber" 2 2 Nonpolynomial |a, delta| huber(a, delta),
    Clip "clip" 2 2 Nonpolynomial |a, delta| clip(a, delta),
    Sign "sign" 1 2 Nonpolynomial |a, _| R::select(a.splat(0.0).less_than(a), a.splat(1.0), R::select(a.less_than(a.splat(0.0)), a.splat(-1.0), a)),
    Heaviside "heaviside" 2 2 Nonpolynomial |a, b| R::select(b.less_than(a), a.splat(1.0), R::select(a.equals(b), a.splat(0.5), a.splat(0.0))),
    DivideOrZero "divide_or_zero" 2 2 Nonpolynomial |a, b| R::select(b.equals(a.splat(0.0)), a.splat(0.0), a / b),
    MultiplyOrZero "multiply_or_zero" 2 2 Nonpolynomial |a, b| R::select(a.equals(a.splat(0.0)), a.splat(0.0), a * b),
    Nonnegative "nonnegative" 1 2 Nonpolynomial |a, _| R::select(a.less_than(a.splat(0.0)), a.splat(f64::NAN), a),
}

impl Function {
    /// The polynomial degree of the result for arguments of the given degrees, or `None` if it is
    /// not a polynomial. A unary function takes the degree of its argument twice.
    pub fn compute_degree(self, [a, b]: [usize; 2]) -> Option<usize> {
        match self.degree_rule() {
            DegreeRule::Linear => Some(a.max(b)),
            DegreeRule::Product => Some(a + b),
            DegreeRule::Quotient => (b == 0).then_some(a),
            DegreeRule::Nonpolynomial => (a == 0 && b == 0).then_some(0),
        }
    }
}

/// Returns `value` in lanes where it is NaN, and `result` in the others.
#[inline(always)]
fn propagate_nan<R: Real>(value: R, result: R) -> R {
    R::select(value.equals(value), result, value)
}

/// Clamps `a` to [-`delta`, `delta`]. NaN is propagated.
#[inline(always)]
fn clip<R: Real>(a: R, delta: R) -> R {
    R::select(delta.less_than(a), delta, R::select(a.less_than(-delta), -delta, a))
}

/// a² / 2 for |a| <= `delta`, and `delta` (|a| - `delta` / 2) otherwise.
#[inline(always)]
fn huber<R: Real>(a: R, delta: R) -> R {
    let clipped = clip(a, delta);
    clipped * (a - clipped * a.splat(0.5))
}

/// Lane-wise maximum that ignores NaN in `value`.
#[inline(always)]
pub fn select_max<R: Real>([maximum, value]: [R; 2]) -> R {
    R::select(maximum.less_than(value), value, maximum)
}
