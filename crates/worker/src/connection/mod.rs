//! One client's connection: request lines in, answers and notifications out, or after `attach` a stream of frames.

mod attach;
mod offers;
mod reader;
mod requests;
mod writer;

pub use self::requests::serve;
