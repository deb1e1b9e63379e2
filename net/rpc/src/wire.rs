//! The messages of `schema/rpc.fbs` as owned values, and which reply answers which request.

use crate::generated;
use flatbuffers::{FlatBufferBuilder, VerifierOptions};
use shardmill_base::limits::{COUNTERS_MAX, LOT_BLOCKS, MESSAGE_BYTES_MAX};
use shardmill_base::{BlockId, Error, ErrorKind, NodeId, Result, Token};
use std::cell::Cell;
use std::time::{SystemTime, UNIX_EPOCH};

pub use generated::{Access, ChangeKind, Condition, JobState, Presence, Right, SafeMode, TaskOutcome};

/// A message that asks for something.
pub trait IsRequest: Into<Request> {
    type Reply: TryFrom<Reply, Error = Error>;
}

macro_rules! owned {
    ($($name:ident),*) => { pastey::paste! { $(pub use generated::[<$name T>] as $name;)* } };
}

macro_rules! requests {
    ($($request:ident => $reply:ident),* $(,)?) => {$(
        owned!($request);
        impl IsRequest for $request {
            type Reply = $reply;
        }
        impl From<$request> for Request {
            fn from(request: $request) -> Self {
                Self::$request(Box::new(request))
            }
        }
    )*};
}

macro_rules! replies {
    ($($reply:ident),*) => {$(
        owned!($reply);
        impl From<$reply> for Reply {
            fn from(reply: $reply) -> Self {
                Self::$reply(Box::new(reply))
            }
        }
        impl TryFrom<Reply> for $reply {
            type Error = Error;
            fn try_from(reply: Reply) -> Result<Self> {
                match reply {
                    Reply::$reply(reply) => Ok(*reply),
                    other => Err(ErrorKind::Other.because(format!("unexpected reply {:?}", other.reply_type()))),
                }
            }
        }
    )*};
}

owned! {
    Request, Reply, RequestEnvelope, RequestId, Origin, Failure, BlockName, Place, Disk, Node, Replica, DiskHealth,
    CopyOutcome, Deletion, Copy, DiskStatus, NodeStatus, MemberStatus, Layout, Trashed, Destination, Part,
    SmallBlock, Value, Change, Stamp,
    Attribute, Attributes, Precondition, ObjectWrite, KeyRange, UploadedPart, ChosenPart,
    Worker, Source, Span, ShuffleUsage, HeldShuffle, ShuffleRule, ShuffleStatus, ApplicationStatus, Writer, CommittedMap,
    ShuffleName, MapAttempt, Tally, PartitionTally, Cursor, Split, Stage, Plan, StageProgress, Task,
    Program, Vacancy, TaskUsage, Counter, Reign, Meter, TaskSpan, ChannelProfile, Profile
}

replies! {
    Done, Lease, Redirect, Member, Members, RaftReply, BackupPiece, Joined, Orders, Rebalancing, Status, Usage,
    Object, ObjectListing, Upload, UploadListing,
    Entry, Listing, TrashListing, Block, Grant, Frozen, PartitionData, JobRecord, JobList, Claim, TaskResult,
    Values, View, Key, Keys, Shuffle, ShuffleReport, Pushed, Surveyed, Launch, Pulse, Meters, Log, Portal
}

requests! {
    AcquireLease => Lease,
    RenewLease => Done,
    ReleaseLease => Done,
    GetMember => Member,
    ChangeMember => Members,
    RaftCall => RaftReply,
    BeginReign => Done,
    ReadBackup => BackupPiece,
    RestorePiece => Done,
    Join => Joined,
    Heartbeat => Orders,
    SetDraining => Done,
    ForgetNode => Done,
    RetireDisk => Done,
    SetSafeMode => Done,
    PurgeQuarantine => Done,
    Rebalance => Rebalancing,
    GetStatus => Status,
    GetUsage => Usage,
    GetMeters => Meters,
    ReadLog => Log,
    GetPortal => Portal,
    Stat => Entry,
    List => Listing,
    MakeDirectory => Done,
    Remove => Done,
    Rename => Done,
    Concatenate => Done,
    SetReplicas => Done,
    SetQuota => Done,
    ListTrash => TrashListing,
    RestoreTrashed => Entry,
    EmptyTrash => Done,
    Reap => Done,
    CheckDestination => Done,
    CloseFile => Done,
    AllocateBlock => Block,
    CheckChain => Done,
    LocateBlock => Block,
    OpenObject => Object,
    MakeMarker => Done,
    CopyObject => Object,
    DeleteObject => Done,
    ListBuckets => Listing,
    DeleteBucket => Done,
    ListObjects => ObjectListing,
    BeginUpload => Done,
    GetUpload => Upload,
    ListUploads => UploadListing,
    CompleteUpload => Done,
    AbortUpload => Done,
    ExpireUpload => Done,
    OpenBlock => Done,
    WritePackets => Done,
    SyncBlock => Done,
    StoreBlocks => Done,
    ReadPackets => Done,
    VerifyBlock => Done,
    GrantShuffle => Grant,
    ReservePush => Done,
    Push => Pushed,
    CommitMap => Done,
    SurveyShuffle => Surveyed,
    FreezeShuffle => Frozen,
    ReadPartitions => PartitionData,
    DropShuffle => Done,
    SubmitJob => Grant,
    TakeJob => JobRecord,
    RecordJob => Done,
    FinishJob => JobRecord,
    CancelJob => JobRecord,
    ListJobs => JobList,
    GetJob => JobRecord,
    WatchJob => JobRecord,
    GetLaunch => Launch,
    PollTask => Pulse,
    OfferTasks => Done,
    ClaimTask => Claim,
    RenewTask => Done,
    FinishTask => Claim,
    EndJob => Done,
    StartHost => Done,
    RunTask => TaskResult,
    ChangeValues => Values,
    ReadValue => View,
    WatchValue => View,
    Unwatch => Done,
    ListGrants => Values,
    CreateKey => Key,
    RevokeKey => Done,
    ListKeys => Keys,
    TakeSecrets => Done,
    RegisterApplication => Done,
    LendKey => Key,
    RegisterShuffle => Shuffle,
    GetShuffle => Shuffle,
    SealShuffle => Shuffle,
    StoreSource => Done,
    KeepSource => Done,
    RemoveShuffle => Done,
    SetShuffleLimits => Done,
    ListShuffles => ShuffleReport,
}

fn verified<'a, T>(bytes: &'a [u8]) -> Result<T::Inner>
where
    T: flatbuffers::Follow<'a> + flatbuffers::Verifiable + 'a,
{
    let limits = VerifierOptions {
        max_tables: MESSAGE_BYTES_MAX / 16,
        max_apparent_size: 2 * MESSAGE_BYTES_MAX,
        ..<_>::default()
    };
    flatbuffers::root_with_opts::<T>(&limits, bytes)
        .map_err(|cause| ErrorKind::Invalid.because(format!("malformed message: {cause}")))
}

/// Each thread keeps its builder, unless a large message has made that grow.
fn encode(build: impl FnOnce(&mut FlatBufferBuilder<'static>)) -> Vec<u8> {
    const KEPT_BYTES_MAX: usize = 64 << 10;
    thread_local!(static BUILDER: Cell<Option<FlatBufferBuilder<'static>>> = const { Cell::new(None) });
    let mut builder = BUILDER.take().unwrap_or_default();
    build(&mut builder);
    let message = builder.finished_data().to_vec();
    if message.len() <= KEPT_BYTES_MAX {
        builder.reset();
        BUILDER.set(Some(builder));
    }
    message
}

pub fn encode_request(envelope: &RequestEnvelope) -> Vec<u8> {
    encode(|builder| {
        let root = envelope.pack(builder);
        builder.finish_minimal(root);
    })
}

pub fn decode_request(bytes: &[u8]) -> Result<RequestEnvelope> {
    Ok(verified::<generated::RequestEnvelope>(bytes)?.unpack())
}

pub fn encode_reply(reply: Result<Reply>) -> Vec<u8> {
    let reply = reply.unwrap_or_else(|error| Reply::Failure(Box::new(error.into())));
    encode(|builder| {
        let root = generated::ReplyEnvelopeT { reply }.pack(builder);
        builder.finish_minimal(root);
    })
}

pub fn decode_reply(bytes: &[u8]) -> Result<Reply> {
    match verified::<generated::ReplyEnvelope>(bytes)?.unpack().reply {
        Reply::Failure(failure) => Err((*failure).into()),
        reply => Ok(reply),
    }
}

/// The answer to a request that a service does not serve, or that comes from a later release.
pub fn unsupported(request: &Request) -> Error {
    ErrorKind::Invalid.because(format!("the request {:?} is not served here", request.request_type()))
}

/// The answer to a key that is no longer good.
pub fn revoked(principal: &str) -> Error {
    ErrorKind::Denied.because(format!("the access key {principal} has been revoked; ask for a new one"))
}

pub fn too_many_counters() -> Error {
    ErrorKind::Invalid.because(format!("a stage may have {COUNTERS_MAX} counters"))
}

pub fn other_winners() -> Error {
    ErrorKind::Conflict.because("it was finalized with other winners; register it anew")
}

pub fn over_shuffle_quota(application: Token) -> Error {
    let advice = "remove shuffles that it no longer needs, or see `shardmill shuffle quota`";
    ErrorKind::OverQuota.because(format!("application {application} is over its quota of shuffle data; {advice}"))
}

/// The wall clock, as messages carry it.
pub fn unix_ms() -> u64 {
    unix_ms_of(SystemTime::now())
}

pub fn unix_ms_of(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

impl BlockName {
    /// The first of the lot that it would be in. A lot's grant names that one.
    pub fn lot(self) -> Self {
        Self { serial: self.serial - self.serial % u64::from(LOT_BLOCKS), ..self }
    }
}

impl NodeStatus {
    /// Whether new work should go elsewhere.
    pub fn is_leaving(&self) -> bool {
        self.draining || self.stopping
    }

    pub fn total(&self, of_disk: impl Fn(&DiskStatus) -> u64) -> u64 {
        self.disks.iter().map(of_disk).sum()
    }
}

impl Status {
    /// How many replicas a block can have: one on each node that is not draining.
    pub fn replicas_possible(&self) -> usize {
        self.nodes.iter().filter(|node| !node.draining).count()
    }
}

impl Entry {
    /// The last name in its path.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl From<()> for Reply {
    fn from((): ()) -> Self {
        Done {}.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: error.kind as u8, message: error.message, node: error.node.map(|node| node.0) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self { kind: ErrorKind::from_code(failure.kind), message: failure.message, node: failure.node.map(NodeId) }
    }
}

impl From<BlockId> for BlockName {
    fn from(id: BlockId) -> Self {
        Self { owner: id.owner.0, serial: id.serial }
    }
}

impl From<BlockName> for BlockId {
    fn from(name: BlockName) -> Self {
        Self { owner: Token(name.owner), serial: name.serial }
    }
}
