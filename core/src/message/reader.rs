//! A bounds-checked reader for AMQP's primitive types.

/// Reads big-endian primitives from a slice. Every method returns `None` if too few bytes remain.
#[derive(Clone, Copy)]
pub(crate) struct ByteReader<'a>(pub &'a [u8]);

impl<'a> ByteReader<'a> {
    pub fn read_bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.read_bytes(N)?.try_into().ok()
    }

    pub fn read_u8(&mut self) -> Option<u8> {
        self.read_array().map(u8::from_be_bytes)
    }

    pub fn read_u16(&mut self) -> Option<u16> {
        self.read_array().map(u16::from_be_bytes)
    }

    pub fn read_u32(&mut self) -> Option<u32> {
        self.read_array().map(u32::from_be_bytes)
    }

    pub fn read_u64(&mut self) -> Option<u64> {
        self.read_array().map(u64::from_be_bytes)
    }

    /// Reads a `shortstr`: bytes with a one-byte length prefix.
    pub fn read_short_string(&mut self) -> Option<&'a [u8]> {
        let len = self.read_u8()?;
        self.read_bytes(len.into())
    }

    /// Reads a `longstr`: bytes with a four-byte length prefix.
    pub fn read_long_string(&mut self) -> Option<&'a [u8]> {
        let len = self.read_u32()?;
        self.read_bytes(len as usize)
    }
}
