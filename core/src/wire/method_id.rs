//! The AMQP 0-9-1 methods that the frame filter and its hooks inspect.

#![expect(missing_docs, reason = "each constant has the name of its AMQP method")]

/// The class id and the method id, as they begin the payload of a method frame.
pub type MethodId = [u8; 4];

const CONNECTION_CLASS: u8 = 10;
const CHANNEL_CLASS: u8 = 20;
pub(super) const BASIC_CLASS: u8 = 60;

pub const CONNECTION_START: MethodId = [0, CONNECTION_CLASS, 0, 10];
pub const CONNECTION_START_OK: MethodId = [0, CONNECTION_CLASS, 0, 11];
pub const CONNECTION_TUNE: MethodId = [0, CONNECTION_CLASS, 0, 30];
pub const CONNECTION_CLOSE: MethodId = [0, CONNECTION_CLASS, 0, 50];
pub const CONNECTION_CLOSE_OK: MethodId = [0, CONNECTION_CLASS, 0, 51];
pub const CONNECTION_BLOCKED: MethodId = [0, CONNECTION_CLASS, 0, 60];
pub const CONNECTION_UNBLOCKED: MethodId = [0, CONNECTION_CLASS, 0, 61];
pub const CONNECTION_UPDATE_SECRET: MethodId = [0, CONNECTION_CLASS, 0, 70];
pub const CONNECTION_UPDATE_SECRET_OK: MethodId = [0, CONNECTION_CLASS, 0, 71];

pub const CHANNEL_OPEN: MethodId = [0, CHANNEL_CLASS, 0, 10];
pub const CHANNEL_CLOSE: MethodId = [0, CHANNEL_CLASS, 0, 40];
pub const CHANNEL_CLOSE_OK: MethodId = [0, CHANNEL_CLASS, 0, 41];

pub const BASIC_QOS: MethodId = [0, BASIC_CLASS, 0, 10];
pub const BASIC_CONSUME: MethodId = [0, BASIC_CLASS, 0, 20];
pub const BASIC_CANCEL: MethodId = [0, BASIC_CLASS, 0, 30];
pub const BASIC_PUBLISH: MethodId = [0, BASIC_CLASS, 0, 40];
pub const BASIC_RETURN: MethodId = [0, BASIC_CLASS, 0, 50];
pub const BASIC_DELIVER: MethodId = [0, BASIC_CLASS, 0, 60];
pub const BASIC_GET_OK: MethodId = [0, BASIC_CLASS, 0, 71];
pub const BASIC_ACK: MethodId = [0, BASIC_CLASS, 0, 80];
pub const BASIC_REJECT: MethodId = [0, BASIC_CLASS, 0, 90];
pub const BASIC_RECOVER: MethodId = [0, BASIC_CLASS, 0, 110];
pub const BASIC_NACK: MethodId = [0, BASIC_CLASS, 0, 120];
