Description: A private bucket for popseg's results, and the roles that cluster.yaml names.
Resources:
  Results:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      LifecycleConfiguration:
        Rules:  # A worker that is killed during an upload leaves its parts behind.
          - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}
  UseResults:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: [{Fn::GetAtt: [Results, Arn]}, {Fn::Sub: "${Results.Arn}/*"}]
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: UseResults}]
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: UseResults}, "arn:aws:iam::aws:policy/AmazonEC2FullAccess"]
      Policies:
        - PolicyName: start-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: iam:PassRole, Resource: {Fn::GetAtt: [WorkerRole, Arn]}}
              - {Effect: Allow, Action: ssm:GetParameters, Resource: "arn:aws:ssm:*::parameter/aws/service/*"}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: popseg-worker, Roles: [{Ref: WorkerRole}]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: popseg-head, Roles: [{Ref: HeadRole}]}
Outputs:
  Bucket: {Value: {Ref: Results}}
