//! A compact binary encoding for the wire's messages.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};

pub trait Codec: Sized {
    fn encode(&self, out: &mut Vec<u8>);

    /// Collections grow only as their bytes arrive, so a false length allocates nothing.
    fn decode(input: &mut dyn Read) -> io::Result<Self>;

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode(&mut out);
        out
    }

    fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.to_bytes())
    }

    /// Reads one value whose encoding is at most `limit` bytes long.
    fn read_from(input: &mut impl Read, limit: u64) -> io::Result<Self> {
        Self::decode(&mut input.take(limit))
    }
}

pub fn malformed(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("malformed wire data: {what}"),
    )
}

macro_rules! integer_codec {
    ($($integer:ty),*) => {$(
        impl Codec for $integer {
            fn encode(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_be_bytes());
            }

            fn decode(input: &mut dyn Read) -> io::Result<Self> {
                let mut bytes = [0; size_of::<Self>()];
                input.read_exact(&mut bytes)?;
                Ok(Self::from_be_bytes(bytes))
            }
        }
    )*};
}
integer_codec!(u8, u16, u32, u64);

impl Codec for bool {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        Ok(u8::decode(input)? != 0)
    }
}

impl<T: Codec> Codec for Vec<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u32).encode(out);
        for item in self.iter() {
            item.encode(out);
        }
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        (0..u32::decode(input)?).map(|_| T::decode(input)).collect()
    }
}

impl<T: Codec> Codec for Option<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        self.is_some().encode(out);
        if let Some(value) = self {
            value.encode(out);
        }
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        if bool::decode(input)? {
            Ok(Some(T::decode(input)?))
        } else {
            Ok(None)
        }
    }
}

impl<A: Codec, B: Codec> Codec for (A, B) {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
        self.1.encode(out);
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        Ok((A::decode(input)?, B::decode(input)?))
    }
}

impl Codec for String {
    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u32).encode(out);
        out.extend_from_slice(self.as_bytes());
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        Self::from_utf8(Vec::decode(input)?).map_err(|_| malformed("text that is not UTF-8"))
    }
}

impl Codec for Ipv4Addr {
    fn encode(&self, out: &mut Vec<u8>) {
        self.to_bits().encode(out);
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        u32::decode(input).map(Self::from_bits)
    }
}

impl Codec for SocketAddrV4 {
    fn encode(&self, out: &mut Vec<u8>) {
        (*self.ip(), self.port()).encode(out);
    }

    fn decode(input: &mut dyn Read) -> io::Result<Self> {
        Codec::decode(input).map(|(address, port)| Self::new(address, port))
    }
}

/// Declares an enum together with its encoding: a tag byte, then the fields in order.
macro_rules! wire_enum {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$variant_meta:meta])* $tag:literal $variant:ident $({ $($field:ident: $kind:ty),* $(,)? })?),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_meta])* $variant $({ $($field: $kind),* })?),*
        }

        impl $crate::wire::codec::Codec for $name {
            fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        out.push($tag);
                        $($($field.encode(out);)*)?
                    })*
                }
            }

            fn decode(input: &mut dyn std::io::Read) -> std::io::Result<Self> {
                match u8::decode(input)? {
                    $($tag => Ok(Self::$variant $({ $($field: <$kind>::decode(input)?),* })?),)*
                    _ => Err($crate::wire::codec::malformed(concat!("an unknown ", stringify!($name)))),
                }
            }
        }
    };
}
pub(crate) use wire_enum;
