//! What is known of the lowest bits of a number.

/// The lowest `bits` bits of a number, up to three.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Low {
    pub bits: u8,
    pub value: u8,
}

impl Low {
    pub const WORD_BITS: u8 = 3;

    fn new(bits: u32, value: u64) -> Self {
        let bits = bits.min(Self::WORD_BITS.into()) as u8;
        let value = value as u8 & ((1 << bits) - 1);
        Self { bits, value }
    }

    pub fn exactly(value: u64) -> Self {
        Self::new(u64::BITS, value)
    }

    pub fn aligned(bits: u8) -> Self {
        Self::new(bits.into(), 0)
    }

    /// How many of the lowest bits are known to be zero.
    pub fn zeros(self) -> u8 {
        self.bits.min(self.value.trailing_zeros() as u8)
    }

    pub fn plus(self, other: Self) -> Self {
        let sum = self.value + other.value;
        Self::new(self.bits.min(other.bits).into(), sum.into())
    }

    /// Keeps only the bits that no number of such steps changes, so that a loop has one version.
    pub fn stepped_by(self, step: Self) -> Self {
        self.plus(Self::aligned(step.zeros()))
    }

    pub fn shifted(self, by: u32) -> Self {
        let by = by.min(Self::WORD_BITS.into());
        Self::new(u32::from(self.bits) + by, u64::from(self.value) << by)
    }

    pub fn meet(self, other: Self) -> Self {
        let same = (self.value ^ other.value).trailing_zeros();
        Self::new(
            same.min(self.bits.min(other.bits).into()),
            self.value.into(),
        )
    }
}
