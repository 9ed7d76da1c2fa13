//! Whether the constant parts of a filter may be evaluated in advance: they must be immutable, run no user's code, and
//! take little time and memory. Short texts such as `repeat(repeat('x', 30000), 30000)` can cost any amount, so this is
//! a list of what is known to be cheap.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Node, NodeTag};

use super::input::numeric_length;
use super::safety::{MAY_FAIL, PLAIN_TYPES, UNSAFE_TYPE, Verdict, is_built_in, is_comparison, require};
use super::tree::items;
use crate::pg::{Oid, hooks};

pub const TOO_LONG: &str = "is too long once its constants are worked out";
const COSTLY: &str = "has a constant part that might be too long or too slow to work out";

/// Of the constants of one filter as they are written out: `1e131071` has as many digits as it says.
pub const MAX_CONSTANT_BYTES: usize = 32 << 10;
/// The largest n of a cast to `char(n)`, which pads.
const MAX_PADDING: i32 = 1024;

/// Casts, by their names in `pg_proc`. The result is hardly longer than the argument.
const CASTS: [&CStr; 10] =
    [c"int2", c"int4", c"int8", c"float4", c"float8", c"numeric", c"text", c"varchar", c"bpchar", c"name"];

/// Cheap while their arguments are short, with a result about as long as those together.
const CHEAP_FUNCTIONS: [&CStr; 23] = [
    c"upper",
    c"lower",
    c"initcap",
    c"btrim",
    c"ltrim",
    c"rtrim",
    c"textcat",
    c"left",
    c"right",
    c"substr",
    c"length",
    c"char_length",
    c"md5",
    c"decode",
    c"abs",
    c"numeric_add",
    c"numeric_sub",
    c"numeric_mul",
    c"numeric_div",
    c"numeric_uminus",
    c"numeric_uplus",
    c"date_trunc",
    c"timezone",
];

/// # Safety
/// `nodes` must be all those of the analysed `expression`.
pub unsafe fn check(expression: *mut Node, nodes: &[*mut Node], max_constant_bytes: usize) -> Verdict {
    // SAFETY: the caller's promise.
    unsafe {
        for &node in nodes {
            require(!is_user_defined(node), "uses COLLATE, or a function, operator or domain that is not built in")?;
        }
        require(!pg_sys::contain_mutable_functions(expression), "depends on the time, a setting or chance")?;
        if !hooks::guard("filter_cost") {
            return Ok(());
        }
        let bytes = constant_bytes(nodes, max_constant_bytes).ok_or(TOO_LONG)?;
        let has_short_constants = bytes <= MAX_CONSTANT_BYTES;
        if let Some(&costly) = nodes.iter().find(|&&node| !is_cheap(node, has_short_constants)) {
            return Err(if pg_sys::contain_var_clause(costly) { MAY_FAIL } else { COSTLY });
        }
        // Other types, such as jsonb, can hide long numbers.
        require(constants(nodes).all(|constant| is_measurable(constant.consttype)), UNSAFE_TYPE)
    }
}

/// About how long the constants of variable length are when written out; `None` if that is above `limit`.
///
/// # Safety
/// `nodes` must be analysed.
pub unsafe fn constant_bytes(nodes: &[*mut Node], limit: usize) -> Option<usize> {
    let mut bytes = 0;
    // SAFETY: each value is of the type that comes with it, which has a variable length.
    unsafe {
        for constant in constants(nodes).filter(|constant| constant.constlen == -1) {
            let (value_type, values) = values_of(constant);
            for value in values {
                bytes += match value_type {
                    pg_sys::NUMERICOID => numeric_length(value),
                    _ => pg_sys::toast_raw_datum_size(value) - pg_sys::VARHDRSZ,
                };
                if bytes > limit {
                    return None;
                }
            }
        }
    }
    Some(bytes)
}

/// Those that are not NULL.
///
/// # Safety
/// `nodes` must be analysed.
unsafe fn constants(nodes: &[*mut Node]) -> impl Iterator<Item = &pg_sys::Const> {
    nodes.iter().filter_map(|&node| {
        // SAFETY: the node is cast to the type that its tag names.
        let constant = unsafe { pgrx::is_a(node, NodeTag::T_Const).then(|| &*node.cast::<pg_sys::Const>()) };
        constant.filter(|constant| !constant.constisnull)
    })
}

/// The constant's value or, of an array, the elements that have a variable length; and their type.
///
/// # Safety
/// `constant` must have a variable length, and not be NULL.
unsafe fn values_of(constant: &pg_sys::Const) -> (Oid, Vec<pg_sys::Datum>) {
    // SAFETY: the array is taken apart by its own element type, into `count` values.
    unsafe {
        let element = pg_sys::get_element_type(constant.consttype);
        if element == Oid::INVALID {
            return (constant.consttype, vec![constant.constvalue]);
        }
        let (mut length, mut by_value, mut alignment) = (0, false, 0);
        pg_sys::get_typlenbyvalalign(element, &mut length, &mut by_value, &mut alignment);
        if length != -1 {
            return (element, Vec::new());
        }
        let array = pg_sys::pg_detoast_datum(constant.constvalue.cast_mut_ptr()).cast();
        let (mut values, mut nulls, mut count) = (null_mut(), null_mut(), 0);
        pg_sys::deconstruct_array(array, element, -1, by_value, alignment, &mut values, &mut nulls, &mut count);
        let present = (0..count as usize).filter(|&at| !*nulls.add(at));
        (element, present.map(|at| *values.add(at)).collect())
    }
}

fn is_measurable(constant_type: Oid) -> bool {
    // SAFETY: takes any id.
    let element = unsafe { pg_sys::get_element_type(constant_type) };
    let scalar = if element == Oid::INVALID { constant_type } else { element };
    PLAIN_TYPES.contains(&scalar) || scalar == pg_sys::UNKNOWNOID || has_fixed_length(scalar)
}

fn has_fixed_length(type_id: Oid) -> bool {
    // SAFETY: takes any id.
    unsafe { pg_sys::get_typlen(type_id) > 0 }
}

/// # Safety
/// `node` must be analysed.
unsafe fn is_user_defined(node: *mut Node) -> bool {
    #[pg_guard]
    unsafe extern "C-unwind" fn is_user_defined_function(function: Oid, _context: *mut c_void) -> bool {
        !is_built_in(function)
    }

    // SAFETY: the caller's promise.
    unsafe {
        // Simplifying turns COLLATE into a node that is written out without it.
        matches!((*node).type_, NodeTag::T_CollateExpr | NodeTag::T_CoerceToDomain)
            || pg_sys::check_functions_in_node(node, Some(is_user_defined_function), null_mut())
    }
}

/// Checks the node's own work, not that of its children.
///
/// # Safety
/// `node` must be analysed, call only built-in functions, and have been through `check_functions_in_node`, which
/// fills in the function of an operator.
unsafe fn is_cheap(node: *mut Node, has_short_constants: bool) -> bool {
    // SAFETY: each node is cast to the type that its tag names; a DistinctExpr and a NullIfExpr are OpExprs.
    unsafe {
        match (*node).type_ {
            NodeTag::T_FuncExpr => {
                let call = &*node.cast::<pg_sys::FuncExpr>();
                is_cheap_call(call.funcid, &items(call.args), call.funcresulttype, has_short_constants)
            }
            NodeTag::T_OpExpr | NodeTag::T_DistinctExpr | NodeTag::T_NullIfExpr => {
                let call = &*node.cast::<pg_sys::OpExpr>();
                is_comparison(call.opno)
                    || is_cheap_call(call.opfuncid, &items(call.args), call.opresulttype, has_short_constants)
            }
            NodeTag::T_ScalarArrayOpExpr => is_comparison((*node.cast::<pg_sys::ScalarArrayOpExpr>()).opno),
            // Reading a text as any other type could make a long number of it.
            NodeTag::T_CoerceViaIO => {
                let result = pg_sys::exprType(node);
                has_fixed_length(result) || [pg_sys::TEXTOID, pg_sys::VARCHAROID, pg_sys::BPCHAROID].contains(&result)
            }
            // These compare, choose among or gather the values of their children.
            NodeTag::T_Var
            | NodeTag::T_Const
            | NodeTag::T_List
            | NodeTag::T_BoolExpr
            | NodeTag::T_NullTest
            | NodeTag::T_BooleanTest
            | NodeTag::T_RelabelType
            | NodeTag::T_NamedArgExpr
            | NodeTag::T_ArrayExpr
            | NodeTag::T_ArrayCoerceExpr
            | NodeTag::T_SubscriptingRef
            | NodeTag::T_RowExpr
            | NodeTag::T_RowCompareExpr
            | NodeTag::T_FieldSelect
            | NodeTag::T_CaseExpr
            | NodeTag::T_CaseTestExpr
            | NodeTag::T_CoalesceExpr
            | NodeTag::T_MinMaxExpr => true,
            _ => false,
        }
    }
}

/// # Safety
/// `function` must exist, and `arguments` be those of an analysed call of it.
unsafe fn is_cheap_call(function: Oid, arguments: &[*mut Node], result: Oid, has_short_constants: bool) -> bool {
    // SAFETY: the caller's promise. The node is cast to the type that its tag names.
    unsafe {
        let takes_fixed_lengths = arguments.iter().all(|&argument| has_fixed_length(pg_sys::exprType(argument)));
        if takes_fixed_lengths && has_fixed_length(result) {
            return true;
        }
        let name = CStr::from_ptr(pg_sys::get_func_name(function));
        if name == c"bpchar"
            && let Some(&modifier) = arguments.get(1)
        {
            return pgrx::is_a(modifier, NodeTag::T_Const)
                && (*modifier.cast::<pg_sys::Const>()).constvalue.value() as i32
                    <= MAX_PADDING + pg_sys::VARHDRSZ as i32;
        }
        CASTS.contains(&name) || (has_short_constants && CHEAP_FUNCTIONS.contains(&name))
    }
}
