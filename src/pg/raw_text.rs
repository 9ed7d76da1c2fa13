//! A `text` value as its bytes. After damage on the disk they need not be valid in any encoding.

use pgrx::{IntoDatum, pg_sys};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Oid;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RawText<Bytes = Vec<u8>>(pub Bytes);

impl RawText {
    pub fn borrowed(&self) -> RawText<&[u8]> {
        RawText(&self.0)
    }
}

impl<Bytes: AsRef<[u8]>> IntoDatum for RawText<Bytes> {
    /// `text` is laid out as `bytea` is.
    fn into_datum(self) -> Option<pg_sys::Datum> {
        self.0.as_ref().into_datum()
    }

    fn type_oid() -> Oid {
        pg_sys::TEXTOID
    }
}

impl Serialize for RawText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for RawText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.to_vec()))
    }
}
