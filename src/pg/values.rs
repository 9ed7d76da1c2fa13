//! Rust values as the parameters and result rows of a statement.

use std::borrow::Cow;

use pgrx::{FromDatum, IntoDatum, pg_sys, varlena};

use super::{Oid, RawText, Timestamp};

/// A bound parameter. Its SQL type follows from its Rust type.
pub trait Arg {
    fn oid(&self) -> Oid;
    fn datum(&self) -> Option<pg_sys::Datum>;
}

impl<T: IntoDatum + Clone> Arg for T {
    fn oid(&self) -> Oid {
        T::type_oid()
    }

    fn datum(&self) -> Option<pg_sys::Datum> {
        self.clone().into_datum()
    }
}

/// One value of a row that is still in memory. Only this directory makes these.
#[derive(Clone, Copy)]
pub struct Cell {
    pub(super) datum: pg_sys::Datum,
    pub(super) is_null: bool,
    pub(super) oid: Oid,
}

/// The wanted columns of a row, read without copying.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub(super) &'a [Cell]);

impl<'a> Fields<'a> {
    pub fn get<T: Column>(self, at: usize) -> T {
        T::read(self.0[at])
    }

    /// The bytes of a `text`, whatever they are. Copies them only if they are compressed or stored out of line.
    pub fn bytes(self, at: usize) -> Cow<'a, [u8]> {
        let cell = self.0[at];
        let value = cell.datum.cast_mut_ptr::<pg_sys::varlena>();
        // SAFETY: a text datum points to a varlena, which stays where it is while the cells are borrowed.
        let bytes = (cell.oid == pg_sys::TEXTOID && !cell.is_null).then(|| unsafe {
            let is_plain =
                varlena::varatt_is_4b_u(value) || (varlena::varatt_is_1b(value) && !varlena::varatt_is_1b_e(value));
            is_plain.then(|| varlena::varlena_to_byte_slice(value))
        });
        bytes.flatten().map_or_else(|| RawText::read(cell).0.into(), Cow::Borrowed)
    }

    /// For a value that is not written back: bytes that are no UTF-8 are replaced.
    pub fn text(self, at: usize) -> Cow<'a, str> {
        match self.bytes(at) {
            // SAFETY: ASCII is UTF-8, and much quicker to recognise.
            Cow::Borrowed(bytes) if bytes.is_ascii() => unsafe { str::from_utf8_unchecked(bytes) }.into(),
            bytes => String::from_utf8_lossy(&bytes).into_owned().into(),
        }
    }
}

/// A type that a result column can be read as. The SQL type must match exactly: cast in the query.
pub trait Column: Sized {
    fn sql_type() -> Oid;
    fn read(cell: Cell) -> Self;
}

/// A single column, or a tuple of them.
pub trait Row: Sized {
    const WIDTH: usize;
    fn types() -> Vec<Oid>;
    fn from_cells(cells: &[Cell]) -> Self;
}

macro_rules! columns {
    ($($type:ty),*) => {$(
        impl Column for Option<$type> {
            fn sql_type() -> Oid {
                <$type>::type_oid()
            }

            fn read(cell: Cell) -> Self {
                assert!(cell.oid == <$type>::type_oid(), "a column of type {} is no {}", cell.oid, stringify!($type));
                // SAFETY: the datum is of this type, as just checked, and the result owns a copy of it.
                unsafe { <$type>::from_polymorphic_datum(cell.datum, cell.is_null, cell.oid) }
            }
        }

        impl Column for $type {
            fn sql_type() -> Oid {
                <$type>::type_oid()
            }

            fn read(cell: Cell) -> Self {
                Option::<$type>::read(cell).expect("a column is unexpectedly NULL")
            }
        }
    )*};
}

columns!(bool, i16, i32, i64, f64, String, Oid, Timestamp);
columns!(Vec<u8>, Vec<i16>, Vec<i32>, Vec<i64>, Vec<Oid>, Vec<String>, Vec<Option<i64>>, Vec<Option<String>>);

impl Column for RawText {
    fn sql_type() -> Oid {
        pg_sys::TEXTOID
    }

    fn read(cell: Cell) -> Self {
        assert!(cell.oid == pg_sys::TEXTOID, "a column of type {} is no text", cell.oid);
        Self(Vec::read(Cell { oid: pg_sys::BYTEAOID, ..cell }))
    }
}

impl<T: Column> Row for T {
    const WIDTH: usize = 1;

    fn types() -> Vec<Oid> {
        vec![T::sql_type()]
    }

    fn from_cells(cells: &[Cell]) -> Self {
        T::read(cells[0])
    }
}

macro_rules! tuples {
    ($($done:ident $at:tt)*;) => {};
    ($($done:ident $at:tt)*; $next:ident $last:tt $($rest:tt)*) => {
        impl<$($done: Column,)* $next: Column> Row for ($($done,)* $next,) {
            const WIDTH: usize = $last + 1;

            fn types() -> Vec<Oid> {
                vec![$($done::sql_type(),)* $next::sql_type()]
            }

            fn from_cells(cells: &[Cell]) -> Self {
                ($($done::read(cells[$at]),)* $next::read(cells[$last]),)
            }
        }
        tuples!($($done $at)* $next $last; $($rest)*);
    };
}

tuples!(A 0; B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11);

/// An argument of any type, as the server would print it.
pub fn as_text(value: pgrx::AnyElement) -> String {
    let (mut function, mut is_long) = (pg_sys::Oid::INVALID, false);
    // SAFETY: the datum is of that type and not NULL, and the result is a string.
    unsafe {
        pg_sys::getTypeOutputInfo(value.oid(), &mut function, &mut is_long);
        std::ffi::CStr::from_ptr(pg_sys::OidOutputFunctionCall(function, value.datum())).to_string_lossy().into_owned()
    }
}
