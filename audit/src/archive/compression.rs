//! Decompressors. Each reads a whole file: parallel compressors and image builders write many
//! streams or frames, one after another.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use flate2::bufread::GzDecoder;
use harden_limits::WINDOW_BYTES;
use lzma_rust2::{LzipReader, LzmaReader, XzReader};
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::format::Compression;

const WINDOW_KIB: u32 = (WINDOW_BYTES >> 10) as u32;

pub(super) fn decoder<'a>(
    compression: Compression,
    input: &'a mut dyn Read,
) -> io::Result<Box<dyn Read + 'a>> {
    let input = BufReader::with_capacity(32 << 10, input);
    Ok(match compression {
        Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        Compression::Gzip => Box::new(Gzip(Some(GzDecoder::new(input)))),
        Compression::Lzip => Box::new(LzipReader::new(input)),
        Compression::Lzma => Box::new(LzmaReader::new_mem_limit(input, WINDOW_KIB, None)?),
        Compression::Xz => Box::new(XzReader::new_mem_limit(input, true, WINDOW_KIB)),
        Compression::Zstd => {
            let mut frame = FrameDecoder::new();
            frame.set_max_window_size(WINDOW_BYTES);
            Box::new(Zstd { input, frame })
        }
    })
}

/// Passes over zeroes, and says whether anything follows them.
pub(super) fn skip_padding(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let buffer = input.fill_buf()?;
        let zeroes = buffer.iter().take_while(|&&byte| byte == 0).count();
        if zeroes == 0 {
            return Ok(!buffer.is_empty());
        }
        input.consume(zeroes);
    }
}

/// Unlike flate2's own reader of several streams, this allows the padding that bsdtar adds.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(stream) = self.0.as_mut().filter(|_| !buffer.is_empty()) {
            let count = stream.read(buffer)?;
            if count > 0 {
                return Ok(count);
            }
            let has_more = skip_padding(stream.get_mut())?;
            let finished = self.0.take().filter(|_| has_more);
            self.0 = finished.map(|stream| GzDecoder::new(stream.into_inner()));
        }
        Ok(0)
    }
}

struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    /// Checks the frame that has ended, and starts the next if there is one.
    fn next_frame(&mut self) -> io::Result<bool> {
        let stated = self.frame.get_checksum_from_data();
        if stated.is_some() && stated != self.frame.get_calculated_checksum() {
            return Err(io::Error::other("the zstd checksum is wrong"));
        }
        while skip_padding(&mut self.input)? {
            match self.frame.reset(&mut self.input) {
                Ok(()) => return Ok(true),
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => super::skip(&mut self.input, length.into())?,
                Err(error) => return Err(io::Error::new(ErrorKind::InvalidData, error)),
            }
        }
        Ok(false)
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                (self.frame)
                    .decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
            } else if !self.next_frame()? {
                return Ok(0);
            }
        }
        self.frame.read(buffer)
    }
}
